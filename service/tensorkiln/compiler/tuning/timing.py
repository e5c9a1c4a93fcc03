"""Times engines, in a way that a busy machine disturbs as little as it can."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.documents import Device
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Engine
from tensorkiln.runtimes.loading import prepare
from tensorkiln.tensors import Tensors

_CPU_BATCHES = (2, 4, 8, 16, 32, 64)
# Each size costs a CUDA graph.
_GPU_BATCHES = (32,)
# The server does not let a batch grow longer than this.
_LONGEST_SECONDS = 0.1
_FEWEST_RUNS, _LEAST_SECONDS, _MOST_SECONDS = 3, 0.002, 0.5
# Below this the server's own cost of a run matters, and so a larger batch always pays.
_CAPPABLE_SECONDS = 0.005
_AS_QUICK = 0.97
_BUSY = 1.3
# Of a batch's inputs and outputs together.
_MOST_BYTES = 64 << 20


@dataclass(frozen=True)
class Timing:
    seconds: dict[int, float]
    """Of one run, by its number of rows."""
    busy: bool
    """Something else had the core for much of the time."""

    @property
    def rate(self) -> float:
        return max(rows / seconds for rows, seconds in self.seconds.items())

    @property
    def enough_rows(self) -> int | None:
        """The size past which batches were seen to get slower for each row."""
        rows = max(n for n, seconds in self.seconds.items() if n / seconds >= _AS_QUICK * self.rate)
        return rows if rows < max(self.seconds) and self.seconds[rows] > _CAPPABLE_SECONDS else None


class Stopwatch:
    def __init__(self, trials: Trials, device: Device, *, batching: bool) -> None:
        # Made-up sequences start out shorter than any real one.
        cases = trials.real or sorted(trials.cases, key=lambda case: -_row_size(case.inputs))
        required = {spec.name for spec in trials.signature.required}
        inputs = {name: array for name, array in cases[0].inputs.items() if name in required}
        self._item = {name: array[:1] for name, array in inputs.items()} if batching else inputs
        self.item_values = sum(array.size for array in self._item.values())
        self._sizes = [1]
        if batching:
            row_bytes = sum(a[:1].nbytes for a in (*inputs.values(), *cases[0].outputs.values()))
            sizes = _GPU_BATCHES if device == "cuda" else _CPU_BATCHES
            self._sizes += (rows for rows in sizes if rows * row_bytes <= _MOST_BYTES)
        # CPU time does not count the turns of other processes. A GPU's work is not in it.
        self._clock = time.perf_counter if device == "cuda" else time.process_time

    def time(self, engine: Engine) -> Timing:
        return self._time(engine, self._sizes, Timing({}, busy=False))

    def time_again(self, engine: Engine, timing: Timing) -> Timing:
        """Noise only ever adds time, so the quickest run is the truest."""
        best = max(timing.seconds, key=lambda rows: rows / timing.seconds[rows])
        return self._time(engine, sorted({1, best}), timing)

    def _time(self, engine: Engine, sizes: Iterable[int], known: Timing) -> Timing:
        seconds = dict(known.seconds)
        wall, spent = 0.0, 0.0
        for rows in sizes:
            batch = {n: a if rows == 1 else np.repeat(a, rows, 0) for n, a in self._item.items()}
            try:
                prepare(engine, batch)
                start, runs = time.perf_counter(), self._runs(engine, batch)
            except InferenceFailed:
                if not seconds:
                    raise
                break
            wall, spent = wall + time.perf_counter() - start, spent + sum(runs)
            seconds[rows] = max(min(*runs, seconds.get(rows, np.inf)), 1e-7)
            if 2 * seconds[rows] > _LONGEST_SECONDS * 1.5:
                break
        return Timing(seconds, known.busy or wall > _BUSY * spent)

    def _runs(self, engine: Engine, batch: Tensors) -> list[float]:
        runs: list[float] = []
        while sum(runs) < (_MOST_SECONDS if len(runs) <= _FEWEST_RUNS else _LEAST_SECONDS):
            start = self._clock()
            engine.run(batch)
            runs.append(max(self._clock() - start, 1e-6))
        return runs


def _row_size(inputs: Tensors) -> int:
    return sum(array[:1].size if array.ndim else 1 for array in inputs.values())
