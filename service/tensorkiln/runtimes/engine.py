"""Where the two journeys meet: the compiler proves an Engine, and serving runs it."""

from typing import Protocol

from tensorkiln.tensors import Tensors


class Engine(Protocol):
    """Safe to run from several threads at once. It is freed when the last reference goes."""

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        """Compute every output, or raise `InferenceFailed`.

        `spread` says that cores are idle, so the run may use them all.
        """
        ...
