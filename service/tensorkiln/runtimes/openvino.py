"""The OpenVINO engine, for CPUs. It serves only with a plain engine behind it: see `backed`."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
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


def compile_model(model: Any, info: EngineInfo, streams: int, threads: int, **more: Any) -> Any:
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
    return core().compile_model(model, "CPU", settings | info.settings | more)


def load(info: EngineInfo, folder: Path, cores: int) -> "OpenVinoEngine":
    return OpenVinoEngine(info, folder, cores)


class OpenVinoEngine:
    def __init__(self, info: EngineInfo, folder: Path, cores: int) -> None:
        model, self._outputs = read(folder)
        self._narrow = _Streams(partial(compile_model, model, info, cores, cores))
        self._wide = _Streams(partial(compile_model, model, info, 1, cores if info.parallel else 1))
        self._alone = threading.Lock()

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        try:
            if spread:
                with self._alone:
                    results = self._wide.run(inputs, cancel)
            else:
                results = self._narrow.run(inputs, cancel)
        # Its exception classes share no base but this one.
        except Exception as error:
            raise InferenceFailed(f"the model rejected these inputs: {explain(error)}") from None
        return dict(zip(self._outputs, results, strict=True))


class _Streams:
    """A run that ends halfway leaves its shapes, and so its data, to the later runs of its stream.

    After one, the compiled model is dropped, with whatever else it was computing.
    """

    def __init__(self, compile: Callable[[], Any]) -> None:
        self._compile = compile
        self._compiling = threading.Lock()
        self._current: tuple[Any, list[Any]] | None = (compile(), [])
        """A compiled model, and its requests that are not in use."""

    def run(self, inputs: Tensors, cancel: Cancel | None) -> list[Any]:
        with self._compiling:
            current = self._current = self._current or (self._compile(), [])
            request = current[1].pop() if current[1] else current[0].create_infer_request()
        try:
            request.start_async(inputs, share_inputs=True)
            while not request.wait_for(_PATIENCE_MILLISECONDS):
                if cancel and cancel.requested:
                    raise InterruptedError("the run was cancelled")
        except Exception:
            self._current = None
            with suppress(Exception):
                request.cancel()
                request.wait()
            raise
        if self._current is not current:
            raise InterruptedError("another run failed beside it")
        results = [tensor.data.copy() for tensor in request.output_tensors]
        current[1].append(request)
        return results


def explain(error: Exception) -> str:
    """OpenVINO's message, without the trail of its source files."""
    text = re.sub(r"(?:Exception from|Check '.*?' failed at) \S+:\d+:", "", str(error))
    return " ".join(text.split())[:2000] or type(error).__name__
