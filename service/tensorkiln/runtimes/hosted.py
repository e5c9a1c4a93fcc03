"""The child's side of a confined engine, and the MessagePack that the two sides speak."""

import os
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import numpy as np
from pydantic import BaseModel

from tensorkiln.documents import ORIGINAL_FILE, EngineInfo
from tensorkiln.errors import DeviceLost, InferenceFailed
from tensorkiln.runtimes import gpu, ort
from tensorkiln.runtimes.engine import Runner
from tensorkiln.runtimes.loading import COMPILED, load_compiled, load_on_framework
from tensorkiln.sandbox.child import inherited
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.tensors import DATATYPES, DTYPES, Shape, Signature, Tensors

Packed: TypeAlias = dict[str, tuple[str, Shape, bytes | list[Any]]]

UNCONFINED = (
    "TensorFlow and PyTorch models are programs, and this system lacks Landlock or libseccomp to "
    "confine them; serve on loopback, or start with --allow-unconfined"
)
_SHRINK_SECONDS = 10


class Plan(BaseModel):
    info: EngineInfo
    signature: Signature
    cores: int
    run_memory: int
    allow_unconfined: bool


def serve(readable: Path, writable: Path, confinement: list[str]) -> None:
    """The child's entry point. It returns when the parent has gone, or the GPU has."""
    channels = [Connection(descriptor) for descriptor in inherited]
    plan = Plan.model_validate_json(channels[0].recv_bytes())
    try:
        engine = _load(plan, readable, confinement)
    except Exception as error:
        channels[0].send_bytes(_failure(error))
        return
    channels[0].send_bytes(pack({}))
    over = threading.Event()
    for channel in channels:
        threading.Thread(target=_answer, args=(engine, channel, over), daemon=True).start()
    while not over.wait(_SHRINK_SECONDS):
        ort.shrink_arena()


def _load(plan: Plan, folder: Path, confinement: list[str]) -> Runner:
    info = plan.info
    if info.runtime in COMPILED:
        ort.share_arena(plan.run_memory)
        return load_compiled(info, plan.signature, folder, plan.cores)
    if not (plan.allow_unconfined or is_complete(confinement)):
        raise PermissionError(UNCONFINED)
    if info.gpu is not None:
        gpu.select(info.gpu)
    scratch = Path(os.environ["TMPDIR"], "model")
    scratch.mkdir()
    threads = plan.cores if info.parallel else 1
    return load_on_framework(info.runtime, folder / ORIGINAL_FILE, info.device, threads, scratch)


def _answer(engine: Runner, channel: Connection, over: threading.Event) -> None:
    try:
        # A request is one byte for `spread`, and then the inputs.
        while request := memoryview(channel.recv_bytes()):
            try:
                # Copied, because a model may write into its inputs.
                inputs = {name: array.copy() for name, array in unpack(request[1:]).items()}
                reply = pack(engine.run(inputs, spread=bool(request[0])))
            except DeviceLost:
                return
            except Exception as error:
                reply = _failure(error)
                ort.shrink_arena()
            channel.send_bytes(reply)
    finally:
        over.set()


def _failure(error: Exception) -> bytes:
    return msgspec.msgpack.encode(str(error)[:2000] or type(error).__name__)


def pack(tensors: Tensors) -> bytes:
    packed: Packed = {
        name: (
            DATATYPES[a.dtype],
            a.shape,
            a.ravel().tolist() if a.dtype == object else a.tobytes(),
        )
        for name, a in tensors.items()
    }
    return msgspec.msgpack.encode(packed)


_decode = msgspec.msgpack.Decoder(Packed | str).decode


def unpack(message: bytes | memoryview) -> Tensors:
    """A message is tensors, or the text of a failure."""
    packed: Packed | str = _decode(message)
    if isinstance(packed, str):
        raise InferenceFailed(packed)
    return {
        name: (
            np.array(data, object)
            if isinstance(data, list)
            else np.frombuffer(data, DTYPES[datatype])
        ).reshape(shape)
        for name, (datatype, shape, data) in packed.items()
    }
