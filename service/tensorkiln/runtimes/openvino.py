"""The OpenVINO engine, for CPUs."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from tensorkiln.documents import WEIGHTS_FILE, EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.tensors import Tensors

GRAPH_FILE = "model.xml"

_INT32 = np.iinfo(np.int32)


@cache
def core() -> Any:
    return openvino.Core()


def compile_model(folder: Path, info: EngineInfo, streams: int, threads: int, **more: Any) -> Any:
    settings = {
        # Left alone, it picks bf16 wherever the CPU has that, and quantizes as it sees fit.
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f32",
        # Other models and the event loop share these cores.
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": threads,
    }
    model = core().read_model(folder / GRAPH_FILE, folder / WEIGHTS_FILE)
    return core().compile_model(model, "CPU", settings | info.settings | more)


def load(info: EngineInfo, folder: Path, cores: int) -> "OpenVinoEngine":
    narrow = _Requests(compile_model(folder, info, cores, cores))
    spreads = info.parallel and cores > 1
    return OpenVinoEngine(
        narrow, _Requests(compile_model(folder, info, 1, cores)) if spreads else narrow
    )


class _Requests:
    """A compiled model, and its requests that are not in use."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.idle: list[Any] = []

    def take(self) -> Any:
        with suppress(IndexError):
            return self.idle.pop()
        return self.model.create_infer_request()


class OpenVinoEngine:
    def __init__(self, narrow: _Requests, wide: _Requests) -> None:
        self._narrow, self._wide = narrow, wide
        self._outputs = [output.any_name for output in narrow.model.outputs]

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        _require_32_bits(inputs)
        requests = self._wide if spread else self._narrow
        request = requests.take()
        try:
            # Only a run that was started this way can be cancelled.
            request.start_async(inputs, share_inputs=True)
            if cancel:
                cancel.on_request(request.cancel)
            request.wait()
            results = [tensor.data.copy() for tensor in request.output_tensors]
        # Its exception classes share no base but this one.
        except Exception as error:
            raise InferenceFailed(f"the model rejected these inputs: {explain(error)}") from None
        if cancel:
            cancel.on_request(None)
            if cancel.requested:
                # Its buffers may hold an earlier answer, and the request may yet be stopped.
                raise InferenceFailed("the run was cancelled")
        requests.idle.append(request)
        return dict(zip(self._outputs, results, strict=True))


def explain(error: Exception) -> str:
    """OpenVINO's message, without the trail of its source files."""
    text = re.sub(r"(?:Exception from|Check '.*?' failed at) \S+:\d+:", "", str(error))
    return " ".join(text.split())[:2000] or type(error).__name__


def _require_32_bits(inputs: Tensors) -> None:
    """It computes in 32 bits. Only ids and masks come to it as INT64, and neither is that large."""
    for name, array in inputs.items():
        if array.dtype == np.int64 and not (
            _INT32.min <= array.min(initial=0) and array.max(initial=0) <= _INT32.max
        ):
            raise InferenceFailed(f"input {name!r} holds an id or a mask that is out of bounds")
