"""Runs a model on made-up inputs."""

import time
from collections.abc import Callable

from tensorkiln.runtimes.torch import OtherResults, TorchEngine
from tensorkiln.tensors import Tensors


class TrialRunner:
    """Made-up inputs can send a loop round for ever, so none gets much longer than others took."""

    def __init__(self, engine: TorchEngine, *, patient: bool) -> None:
        self.varies = False
        """Whether some inputs gave other outputs than the signature has."""
        self.engine = engine
        self._least = 15.0 if patient else 0.5
        engine.loop_seconds = max(self._least, 5)

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        try:
            return self._timed(self.engine.run, inputs)
        except OtherResults:
            self.varies = True
            raise

    def results(self, inputs: Tensors) -> Tensors:
        return self._timed(self.engine.results, inputs)

    def _timed(self, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        start = time.perf_counter()
        results = run(inputs)
        self._least = max(self._least, 10 * (time.perf_counter() - start))
        self.engine.loop_seconds = self._least
        return results
