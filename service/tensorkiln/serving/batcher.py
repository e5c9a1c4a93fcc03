"""Sorts one engine's requests into lanes of those that cost alike, and runs them together."""

import math
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import msgspec
import numpy as np

from tensorkiln.documents import MERGED_RANK, EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.serving.engines.managed import ManagedEngine
from tensorkiln.tensors import FREE, Shape, Signature, Tensors

Result: TypeAlias = Tensors | Exception
Shapes: TypeAlias = tuple[tuple[str, Shape], ...]

_REMEMBERED_SHAPES = 4096


class Lane:
    """What is known of the requests of one shape or, if they may merge, of one shape of row."""

    def __init__(self, *, merges: bool, most_rows: int | None = None) -> None:
        self.merges, self.most_rows = merges, most_rows
        self.running_rows = 0
        self.seconds_per_row: float | None = None
        self.cheap_rows = 0
        """The most rows that are known to cost less than a hand-off to a thread."""


class Job(msgspec.Struct, eq=False):
    """One request's part in a run."""

    inputs: Tensors
    rows: int
    done: Callable[[Result], None] | None
    """None once it has been called, or the job withdrawn."""
    queue: "Queue | None" = None
    """Where it waits, while it does."""
    alone: bool = False
    """It was in a merged run that went wrong, and may be why."""
    started: float = 0
    ended: float = 0
    batch_rows: int = 0
    """The size of its run, in just one job of each run."""


class Queue:
    """The waiting jobs of one lane and one priority, oldest first."""

    def __init__(self, lane: Lane, priority: int) -> None:
        self.lane, self.priority = lane, priority
        self.jobs: deque[Job] = deque()
        self.rows = 0

    def take(self, most_rows: int) -> tuple[list[Job], int]:
        """The oldest job, with as many of the next as fit. Also their rows."""
        jobs = self.jobs
        batch = [jobs.popleft()]
        rows = batch[0].rows
        if self.lane.merges and not batch[0].alone:
            while jobs and rows + jobs[0].rows <= most_rows:
                rows += jobs[0].rows
                batch.append(jobs.popleft())
        for job in batch:
            job.queue = None
        self.rows -= rows
        return batch, rows


class Batcher:
    """It belongs to the event loop. Only `execute` may run elsewhere."""

    def __init__(self, engine: ManagedEngine, info: EngineInfo, signature: Signature) -> None:
        self.engine, self.info, self.signature = engine, info, signature
        self.queues: dict[tuple[Lane, int], Queue] = {}
        """Exactly those that hold jobs, in the order of their turns."""
        self.running = self.strays = 0
        self.seconds_spent = 0.0
        self.seconds_per_job = 0.0
        self._required = {spec.name for spec in signature.required}
        self._any_rank = {spec.name for spec in signature.required if spec.shape is None}
        self._places: dict[Shapes, tuple[Lane, int]] = {}
        self._merging: dict[Shapes, Lane] = {}

    def place(self, inputs: Tensors) -> tuple[Lane, int]:
        """The lane for these inputs, and how many rows they count as."""
        shapes = tuple([(name, array.shape) for name, array in inputs.items()])
        return self._places.get(shapes) or self._new_place(shapes)

    def execute(self, batch: list[Job], spread: bool, cancel: Cancel | None) -> list[Tensors]:
        if len(batch) == 1:
            return [self.engine.run(batch[0].inputs, spread=spread, cancel=cancel)]
        names = batch[0].inputs
        merged = {name: np.concatenate([job.inputs[name] for job in batch]) for name in names}
        outputs = self.engine.run(merged, spread=spread, cancel=cancel).items()
        results = []
        start = 0
        for job in batch:
            end = start + job.rows
            results.append({name: array[start:end] for name, array in outputs})
            start = end
        if any(len(array) != start for _, array in outputs):
            raise InferenceFailed("an output does not have a row for each row of the inputs")
        return results

    def _new_place(self, shapes: Shapes) -> tuple[Lane, int]:
        if len(self._places) == _REMEMBERED_SHAPES:
            self._places.clear()
            self._merging.clear()
        if self._may_merge(shapes):
            row_shapes = tuple(sorted((name, shape[1:]) for name, shape in shapes))
            values, most = sum(math.prod(shape) for _, shape in row_shapes), self.info.most_values
            lane = Lane(merges=True, most_rows=most and max(1, most // values))
            place = self._merging.setdefault(row_shapes, lane), shapes[0][1][0]
        else:
            place = Lane(merges=False), 1
        self._places[shapes] = place
        return place

    def _may_merge(self, shapes: Shapes) -> bool:
        """The proof of independence covers just the required inputs, with equal rows in each."""
        return (
            self.info.batching
            and {name for name, _ in shapes} == self._required
            and all(len(shape) == MERGED_RANK for name, shape in shapes if name in self._any_rank)
            and len({shape[0] for _, shape in shapes}) == 1
            and all(0 not in shape for _, shape in shapes)
            and (not self.info.batching_aligned or self._is_aligned(dict(shapes)))
        )

    def _is_aligned(self, shapes: dict[str, Shape]) -> bool:
        free = {
            (axis, shapes[spec.name][axis])
            for spec in self.signature.required
            for axis, size in enumerate(spec.shape or (FREE,) * MERGED_RANK)
            if size == FREE
        }
        return len(free) == len(dict(free))
