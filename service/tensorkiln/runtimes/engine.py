"""Where the two journeys meet: the compiler proves an Engine, and serving runs it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from tensorkiln.tensors import Array, Tensors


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


def is_near(result: Array, expected: Array, error: float) -> bool:
    """A quick check at run time. The compiler's own is finer."""
    if result.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(result, expected)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(result, expected, 0, error * scale, equal_nan=True)
