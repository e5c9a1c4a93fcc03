"""Where the two journeys meet: the compiler proves an Engine, and serving runs it."""

import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from tensorkiln.documents import Device, EngineInfo
from tensorkiln.tensors import Tensors

# By name, because most are optional, and a framework may be imported only in a confined child.
COMPILED = {
    "onnxruntime": "tensorkiln.runtimes.ort:load",
}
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


def load_compiled(info: EngineInfo, folder: Path, cores: int) -> Engine:
    """Load what the compiler wrote. The folder may be removed afterwards."""
    load = pkgutil.resolve_name(COMPILED[info.runtime])
    engine: Engine = load(info, folder, cores if info.parallel else 1)
    return engine


def load_on_framework(
    runtime: str, file: Path, device: Device, threads: int, scratch: Path
) -> Runner:
    """Load what the runtime's format wrote. It may unpack into `scratch`, an empty folder."""
    runner: Runner = pkgutil.resolve_name(_FRAMEWORKS[runtime])(file, device, threads, scratch)
    return runner
