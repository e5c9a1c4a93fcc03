"""An Engine that lives in a confined child, for models that are programs.

The two sides speak MessagePack over pipes, with one pair of pipes for each run at a time.
"""

import os
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from subprocess import Popen
from typing import TypeAlias
from weakref import finalize

import msgspec
import numpy as np

from tensorkiln import machine
from tensorkiln.documents import ORIGINAL_FILE, Device
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Cancel, Runner, load_on_framework
from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.sandbox.launcher import start_resident
from tensorkiln.tensors import DATATYPES, DTYPES, Shape, Tensors

Packed: TypeAlias = dict[str, tuple[str, Shape, bytes | list[str]]]
Channel: TypeAlias = tuple[Connection, Connection]
"""To read from, and to write to."""

UNCONFINED = (
    "TensorFlow and PyTorch models are programs, and this system lacks Landlock or libseccomp to "
    "confine them; serve on loopback, or start with --allow-unconfined"
)
_PLAN_FILE = "plan.json"


class Plan(msgspec.Struct):
    runtime: str
    device: Device
    threads: int
    allow_unconfined: bool
    descriptors: list[tuple[int, int]] = []


class ConfinedEngine:
    def __init__(self, plan: Plan, folder: Path, scratch: Path) -> None:
        self._start = partial(_Child, plan, folder, scratch)
        self._child = self._start()
        self._restarting = threading.Lock()

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        request = _encode(inputs)
        # The first death may be another request's doing, or nobody's.
        for _ in range(2):
            with self._restarting:
                if self._child.dead:
                    self._child = self._start()
                child = self._child
            with suppress(EOFError, OSError):
                return _decode(child.ask(request))
        raise InferenceFailed("the model's process crashed on these inputs")


class _Child:
    def __init__(self, plan: Plan, folder: Path, scratch: Path) -> None:
        self.dead = False
        self._idle: SimpleQueue[Channel] = SimpleQueue()
        plan.descriptors = []
        for _ in range(machine.cpu_count()):
            (reply_out, reply_in), (request_out, request_in) = os.pipe(), os.pipe()
            self._idle.put(_channel(reply_out, request_in))
            plan.descriptors.append((request_out, reply_in))
        theirs = [descriptor for pair in plan.descriptors for descriptor in pair]
        try:
            (folder / _PLAN_FILE).write_bytes(msgspec.json.encode(plan))
            memory = machine.memory_bytes() * 3 // 4
            order = Order(str(folder), str(scratch), 0, memory, gpu=plan.device == "cuda")
            process = start_resident(f"{__name__}:serve", order, theirs)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        self._end = finalize(self, _kill, process)
        try:
            _decode(self.ask(b""))
        except (EOFError, OSError):
            raise InferenceFailed("its process crashed while starting") from None

    def ask(self, request: bytes) -> bytes:
        replies, requests = channel = self._idle.get()
        try:
            requests.send_bytes(request)
            return replies.recv_bytes()
        except (EOFError, OSError):
            self.dead = True
            self._end()
            raise
        finally:
            self._idle.put(channel)


def _kill(process: Popen[bytes]) -> None:
    process.kill()
    process.wait()


def serve(readable: Path, writable: Path, confinement: list[str]) -> None:
    """The child's entry point. It returns when the parent has gone."""
    plan = msgspec.json.decode((readable / _PLAN_FILE).read_bytes(), type=Plan)
    channels = [_channel(*pair) for pair in plan.descriptors]
    requests, replies = channels[0]
    requests.recv_bytes()
    try:
        if not (plan.allow_unconfined or is_complete(confinement)):
            raise PermissionError(UNCONFINED)
        scratch = Path(os.environ["TMPDIR"], "model")
        scratch.mkdir()
        file = readable / ORIGINAL_FILE
        engine = load_on_framework(plan.runtime, file, plan.device, plan.threads, scratch)
    except Exception as error:
        replies.send_bytes(msgspec.msgpack.encode(str(error)))
        return
    replies.send_bytes(_encode({}))
    orphaned = threading.Event()
    for channel in channels:
        threading.Thread(target=_answer, args=(engine, channel, orphaned), daemon=True).start()
    orphaned.wait()


def _answer(engine: Runner, channel: Channel, orphaned: threading.Event) -> None:
    requests, replies = channel
    try:
        while request := requests.recv_bytes():
            try:
                # Copied, because a model may write into its inputs.
                inputs = {name: array.copy() for name, array in _decode(request).items()}
                reply = _encode(engine.run(inputs))
            except Exception as error:
                reply = msgspec.msgpack.encode(str(error)[:2000])
            replies.send_bytes(reply)
    finally:
        orphaned.set()


def _channel(reading: int, writing: int) -> Channel:
    return Connection(reading, writable=False), Connection(writing, readable=False)


def _encode(tensors: Tensors) -> bytes:
    packed: Packed = {
        name: (
            DATATYPES[a.dtype],
            a.shape,
            a.ravel().tolist() if a.dtype == object else a.tobytes(),
        )
        for name, a in tensors.items()
    }
    return msgspec.msgpack.encode(packed)


_unpack = msgspec.msgpack.Decoder(Packed | str).decode


def _decode(message: bytes) -> Tensors:
    """A message is tensors, or the text of a failure."""
    packed: Packed | str = _unpack(message)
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
