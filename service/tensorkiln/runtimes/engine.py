"""Where the two journeys meet: the compiler proves an Engine, and serving runs it."""

import pkgutil
from pathlib import Path
from typing import Protocol

from tensorkiln.documents import Device
from tensorkiln.tensors import Tensors

# By name, because a framework may be imported only in a confined child.
_FRAMEWORKS = {
    "tensorflow": "tensorkiln.runtimes.tensorflow:load",
    "torch": "tensorkiln.runtimes.torch:load",
}


class Engine(Protocol):
    """Safe to run from several threads at once. It is freed when the last reference goes."""

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        """Compute every output, or raise `InferenceFailed`.

        `spread` says that cores are idle, so the run may use them all.
        """
        ...


def load_on_framework(
    runtime: str, file: Path, device: Device, threads: int, scratch: Path
) -> Engine:
    """Load what the runtime's format wrote. It may unpack into `scratch`, an empty folder."""
    engine: Engine = pkgutil.resolve_name(_FRAMEWORKS[runtime])(file, device, threads, scratch)
    return engine
