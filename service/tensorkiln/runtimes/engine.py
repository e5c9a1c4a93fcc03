"""Where the two journeys meet: the compiler proves an Engine, and serving runs it."""

import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np

from tensorkiln.documents import Device, EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.tensors import Array, Tensors

# Starts the name of each output that the compiler added. It is true where an index is out of range.
ALARM = "tensorkiln/out of range/"

# By name, because most are optional, and a framework may be imported only in a confined child.
COMPILED = {
    "onnxruntime": "tensorkiln.runtimes.ort:load",
    "openvino": "tensorkiln.runtimes.openvino:load",
}
_ON_GPU = "tensorkiln.runtimes.cuda.engine:load"
_BACKED = "tensorkiln.runtimes.backed:load"
_FRAMEWORKS = {
    "tensorflow": "tensorkiln.runtimes.tensorflow:load",
    "torch": "tensorkiln.runtimes.torch:load",
}


class Cancel:
    """Lets one thread stop the run of another."""

    __slots__ = ("_stop", "requested")

    def __init__(self) -> None:
        self.requested = False
        self._stop: Callable[[], object] | None = None

    def request(self) -> None:
        self.requested = True
        if stop := self._stop:
            stop()

    def on_request(self, stop: Callable[[], object] | None) -> None:
        """For engines. `stop` may be called twice, and replaces any that was given before."""
        self._stop = stop
        if stop and self.requested:
            stop()


@contextmanager
def cancel_after(seconds: float) -> Iterator[Cancel]:
    cancel = Cancel()
    timer = threading.Timer(seconds, cancel.request)
    timer.start()
    try:
        yield cancel
    finally:
        timer.cancel()


class Runner(Protocol):
    """Safe to run from several threads at once. It is freed when the last reference goes."""

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        """Compute every output, or raise `InferenceFailed`.

        `spread` says that cores are idle, so the run may use them all.
        """
        ...


class Engine(Runner, Protocol):
    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        """A run that is cancelled fails as soon as it can, as a rule at its next node."""
        ...


@runtime_checkable
class _Adaptive(Protocol):
    def prepare(self, inputs: Tensors) -> None: ...


class Guarded:
    """Fails on inputs that the runtime alone would answer with nonsense, or crash on."""

    def __init__(self, engine: Engine, *, refuses_empty: bool) -> None:
        self.engine = engine
        self._refuses_empty = refuses_empty

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        for name, array in inputs.items() if self._refuses_empty else ():
            if not array.size:
                raise InferenceFailed(f"input {name!r} is empty, which a recurrent op cannot take")
        outputs = self.engine.run(inputs, spread=spread, cancel=cancel)
        for alarm in [name for name in outputs if name.startswith(ALARM)]:
            if outputs.pop(alarm).any():
                node = alarm.removeprefix(ALARM)
                raise InferenceFailed(
                    f"the model rejected these inputs: an index at node {node!r} is out of bounds"
                )
        return outputs


def load_compiled(info: EngineInfo, folder: Path, cores: int) -> Engine:
    """Load what the compiler wrote. The folder may be removed afterwards."""
    load = pkgutil.resolve_name(_ON_GPU if info.device == "cuda" else COMPILED[info.runtime])
    engine: Engine = load(info, folder, cores)
    if info.checks_indexes:
        engine = Guarded(engine, refuses_empty=False)
    if info.backed_to:
        engine = pkgutil.resolve_name(_BACKED)(engine, info, folder, cores)
    return Guarded(engine, refuses_empty=True) if info.refuses_empty else engine


def prepare(engine: Engine, inputs: Tensors) -> None:
    """Have an engine that adapts to the shapes it meets do so for these now."""
    while isinstance(engine, Guarded):
        engine = engine.engine
    if isinstance(engine, _Adaptive):
        engine.prepare(inputs)


def load_on_framework(
    runtime: str, file: Path, device: Device, threads: int, scratch: Path
) -> Runner:
    """Load what the runtime's format wrote. It may unpack into `scratch`, an empty folder."""
    runner: Runner = pkgutil.resolve_name(_FRAMEWORKS[runtime])(file, device, threads, scratch)
    return runner


def independent_rows(inputs: Tensors, info: EngineInfo) -> int | None:
    """The number of rows, if they are proven not to affect one another's answers."""
    shapes = {array.shape for array in inputs.values()}
    rows = {shape[0] for shape in shapes} if info.batching else set()
    covered_by_proof = len(rows) == 1 and (len(shapes) == 1 or not info.batching_aligned)
    return rows.pop() if covered_by_proof else None


def is_near(result: Array, expected: Array, error: float) -> bool:
    """A quick check at run time. The compiler's own is finer."""
    if result.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(result, expected)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(result, expected, 0, error * scale, equal_nan=True)
