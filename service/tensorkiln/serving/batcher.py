"""Sorts one engine's requests into lanes: queues of those that cost alike and may share a run."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorkiln.documents import MERGED_RANK, EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Engine
from tensorkiln.tensors import FREE, Shape, Signature, Tensors

Result: TypeAlias = Tensors | Exception
Call: TypeAlias = tuple[Tensors, int, Callable[[Result], None]]
"""A request's inputs, its number of rows, and who gets its result."""
Shapes: TypeAlias = tuple[tuple[str, Shape], ...]

_REMEMBERED_SHAPES = 4096


class Lane:
    """The queue and its counts belong to the event loop. Only `execute` may run elsewhere."""

    def __init__(self, engine: Engine, *, merges: bool, steady: bool) -> None:
        self.engine = engine
        self.merges = merges
        self.steady = steady
        self.calls: deque[Call] = deque()
        self.waiting_rows = 0
        self.running_rows = 0
        self.seconds_per_row: float | None = None
        self.cheap_rows = 0
        """The most rows that have been seen to cost less than a hand-off to a thread."""

    def take(self, most_rows: int) -> tuple[list[Call], int]:
        """The oldest call, with as many of the next as fit. Also their rows."""
        calls = self.calls
        if self.merges and self.waiting_rows <= most_rows:
            batch, rows = list(calls), self.waiting_rows
            calls.clear()
        else:
            batch = [calls.popleft()]
            rows = batch[0][1]
            while self.merges and calls and rows + calls[0][1] <= most_rows:
                batch.append(calls.popleft())
                rows += batch[-1][1]
        self.waiting_rows -= rows
        return batch, rows

    def execute(self, batch: list[Call], spread: bool) -> list[Result]:
        """One result for each call. It never raises, and a bad call fails alone."""
        try:
            if len(batch) == 1:
                return [self.engine.run(batch[0][0], spread=spread)]
            return self._run_merged(batch, spread)
        except Exception as error:
            if len(batch) == 1:
                return [error]
        return [self.execute([call], spread)[0] for call in batch]

    def _run_merged(self, batch: list[Call], spread: bool) -> list[Result]:
        merged = {name: np.concatenate([call[0][name] for call in batch]) for name in batch[0][0]}
        outputs = self.engine.run(merged, spread=spread).items()
        results: list[Result] = []
        start = 0
        for _, rows, _ in batch:
            end = start + rows
            results.append({name: array[start:end] for name, array in outputs})
            start = end
        if any(len(array) != start for _, array in outputs):
            raise InferenceFailed("an output does not have a row for each row of the inputs")
        return results


class Batcher:
    def __init__(self, engine: Engine, info: EngineInfo, signature: Signature) -> None:
        self.info, self.signature = info, signature
        self._engine = engine
        self._required = {spec.name for spec in signature.required}
        self._any_rank = {spec.name for spec in signature.required if spec.shape is None}
        self._places: dict[Shapes, tuple[Lane, int]] = {}
        self._merging: dict[Shapes, Lane] = {}

    def place(self, inputs: Tensors) -> tuple[Lane, int]:
        """The lane for these inputs, and how many rows they count as."""
        shapes = tuple([(name, array.shape) for name, array in inputs.items()])
        return self._places.get(shapes) or self._new_place(shapes)

    def _new_place(self, shapes: Shapes) -> tuple[Lane, int]:
        if len(self._places) == _REMEMBERED_SHAPES:
            self._places.clear()
            self._merging.clear()
        steady = self.info.steady and self.info.device == "cpu"
        if self._may_merge(shapes):
            row_shapes = tuple(sorted((name, shape[1:]) for name, shape in shapes))
            lane = Lane(self._engine, merges=True, steady=steady)
            place = self._merging.setdefault(row_shapes, lane), shapes[0][1][0]
        else:
            place = Lane(self._engine, merges=False, steady=steady), 1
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
