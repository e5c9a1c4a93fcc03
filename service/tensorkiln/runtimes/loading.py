"""From the files that a compile wrote to the engine that runs them."""

import pkgutil
from pathlib import Path
from typing import Protocol, runtime_checkable

from tensorkiln.documents import Device, EngineInfo
from tensorkiln.runtimes import backed
from tensorkiln.runtimes.engine import Engine, Runner
from tensorkiln.runtimes.guards import EmptinessGuard, IndexGuard
from tensorkiln.runtimes.ort import OrtEngine
from tensorkiln.tensors import Signature, Tensors

# By name, because most are optional, and a framework may be imported only in a confined child.
COMPILED = {
    "onnxruntime": "tensorkiln.runtimes.ort:load",
    "openvino": "tensorkiln.runtimes.openvino:OpenVinoEngine",
}
_FRAMEWORKS = {
    "tensorflow": "tensorkiln.runtimes.tensorflow:load",
    "torch": "tensorkiln.runtimes.torch:load",
}


def load_compiled(info: EngineInfo, signature: Signature, folder: Path, cores: int) -> Engine:
    """Load what the compiler wrote. The folder may be removed afterwards."""
    engine: Engine
    if info.device == "cuda":
        # CUDA's bindings are not on every platform.
        from tensorkiln.runtimes.cuda.engine import CudaEngine

        engine = CudaEngine(info, signature, folder)
    else:
        engine = pkgutil.resolve_name(COMPILED[info.runtime])(info, folder, cores)
    if info.checks_indexes:
        engine = IndexGuard(engine)
    if info.backed_to:
        plain = OrtEngine(folder, "cpu", name=backed.MODEL_FILE)
        engine = backed.Backed(engine, plain, info, signature)
    return EmptinessGuard(engine) if info.refuses_empty else engine


def load_on_framework(
    runtime: str, file: Path, device: Device, threads: int, scratch: Path
) -> Runner:
    """Load what the runtime's format wrote. It may unpack into `scratch`, an empty folder."""
    runner: Runner = pkgutil.resolve_name(_FRAMEWORKS[runtime])(file, device, threads, scratch)
    return runner


@runtime_checkable
class _Adaptive(Protocol):
    def prepare(self, inputs: Tensors) -> None: ...


def prepare(engine: Engine, inputs: Tensors) -> None:
    """Have an engine that adapts to the shapes it meets do so for these now."""
    while isinstance(engine, IndexGuard | EmptinessGuard):
        engine = engine.engine
    if isinstance(engine, _Adaptive):
        engine.prepare(inputs)
