"""The OpenVINO engine, for CPUs. It serves only with a plain engine behind it: see `backed`."""

import json
import re
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from queue import LifoQueue
from typing import Any

import openvino

from tensorkiln.documents import WEIGHTS_FILE, EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.tensors import Tensors

_GRAPH_FILE = "model.xml"
# OpenVINO keeps a set of names for an output, and two outputs may be one tensor.
_OUTPUT_NAMES = "tensorkiln_outputs"
# Stopping a run costs a recompile, so a short one is left to end.
_PATIENCE_MILLISECONDS = 1000
# Each has its own packed weights, so a large machine has wider ones instead of more.
_MOST_STREAMS = 8
# Compiles of one model must not overlap either.
_compiling = threading.Lock()


@cache
def core() -> Any:
    return openvino.Core()


def write(source: Path, outputs: list[str], folder: Path) -> None:
    model = core().read_model(source)
    model.set_rt_info(json.dumps(outputs), _OUTPUT_NAMES)
    openvino.serialize(model, folder / _GRAPH_FILE, folder / WEIGHTS_FILE)


def read(folder: Path) -> tuple[Any, list[str]]:
    """The model, and the names of its outputs."""
    model = core().read_model(folder / _GRAPH_FILE, folder / WEIGHTS_FILE)
    return model, json.loads(model.get_rt_info(_OUTPUT_NAMES).astype(str))


def compile_model(model: Any, info: EngineInfo, threads: int, **more: Any) -> Any:
    settings = {
        # Left alone, it picks bf16 wherever the CPU has that, and quantizes as it sees fit.
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f32",
        # Other models and the event loop share these cores.
        "ENABLE_CPU_PINNING": False,
        "ENABLE_HYPER_THREADING": True,
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
    }
    with _compiling:
        return core().compile_model(model, "CPU", settings | info.settings | more)


class OpenVinoEngine:
    def __init__(self, info: EngineInfo, folder: Path, cores: int) -> None:
        model, self._outputs = read(folder)
        streams = min(cores, _MOST_STREAMS)
        self._narrow = _Streams(streams, partial(compile_model, model, info, cores // streams))
        self._wide = _Streams(1, partial(compile_model, model, info, cores))
        self._spreads = info.parallel

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        try:
            results = (self._wide if spread and self._spreads else self._narrow).run(inputs, cancel)
        # Its exception classes share no base but this one.
        except Exception as error:
            raise InferenceFailed(f"the model rejected these inputs: {explain(error)}") from None
        return dict(zip(self._outputs, results, strict=True))


class _Streams:
    """A compiled model for each run at a time, made when it is first needed.

    OpenVINO's own streams would share their weights, but race as they are compiled: one int8
    ResNet-50 in five then gave nonsense for good.
    """

    def __init__(self, count: int, compile: Callable[[], Any]) -> None:
        self._compile = compile
        self._idle: LifoQueue[Any] = LifoQueue()
        for _ in range(count):
            self._idle.put(None)

    def run(self, inputs: Tensors, cancel: Cancel | None) -> list[Any]:
        request, sound = self._idle.get(), None
        try:
            request = request or self._compile().create_infer_request()
            _infer(request, inputs, cancel)
            results, sound = [tensor.data.copy() for tensor in request.output_tensors], request
            return results
        finally:
            # A run that ends halfway would leave its shapes, and so its data, to the next.
            self._idle.put(sound)


def _infer(request: Any, inputs: Tensors, cancel: Cancel | None) -> None:
    request.start_async(inputs, share_inputs=True)
    while not request.wait_for(_PATIENCE_MILLISECONDS):
        if cancel and cancel.requested:
            request.cancel()
            request.wait()
            raise InterruptedError("the run was cancelled")


def explain(error: Exception) -> str:
    """OpenVINO's message, without the trail of its source files."""
    text = re.sub(r"(?:Exception from|Check '.*?' failed at) \S+:\d+:", "", str(error))
    return " ".join(text.split())[:2000] or type(error).__name__
