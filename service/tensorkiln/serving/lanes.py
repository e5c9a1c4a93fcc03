"""Sorts one engine's requests by shape, into lanes of those that cost alike and may merge."""

import math
from typing import TypeAlias

from tensorkiln.documents import MERGED_RANK, EngineInfo
from tensorkiln.tensors import FREE, Shape, Signature, Tensors

Shapes: TypeAlias = tuple[tuple[str, Shape], ...]

INLINE_SECONDS = 0.0003
"""A run this short costs less on the event loop than it would to hand to a thread."""
# Work shorter than this is not split between cores.
_SPLIT_SECONDS = 0.002
# Batches stop growing here: past it they gain nothing and hold up other requests.
_BATCH_SECONDS = 0.1
_REMEMBERED_SHAPES = 4096


class Lane:
    """What is known of the requests of one shape or, if they may merge, of one shape of row."""

    def __init__(self, *, merges: bool, most_rows: int | None = None) -> None:
        self.merges, self._most_rows = merges, most_rows
        self.running_rows = 0
        self.seconds_per_row: float | None = None
        self.inline_rows = 0
        """The most rows that are known to take less than `INLINE_SECONDS`."""

    def share(self, waiting_rows: int, streams: int) -> int:
        """The rows that one run should take, so that the streams get even parts of the work."""
        if self.seconds_per_row is None:
            return 1
        even = math.ceil((waiting_rows + self.running_rows) / streams)
        least, most = (int(s / self.seconds_per_row) for s in (_SPLIT_SECONDS, _BATCH_SECONDS))
        return min(max(even, least), most, self._most_rows or most)


class Lanes:
    def __init__(self, info: EngineInfo, signature: Signature) -> None:
        self._info, self._required = info, signature.required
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
        if self._may_merge(dict(shapes)):
            row_shapes = tuple(sorted((name, shape[1:]) for name, shape in shapes))
            values, most = sum(math.prod(shape) for _, shape in row_shapes), self._info.most_values
            lane = Lane(merges=True, most_rows=most and max(1, most // values))
            place = self._merging.setdefault(row_shapes, lane), shapes[0][1][0]
        else:
            place = Lane(merges=False), 1
        self._places[shapes] = place
        return place

    def _may_merge(self, shapes: dict[str, Shape]) -> bool:
        """The proof of independence covers just the required inputs, with equal rows in each."""
        any_rank = (spec.name for spec in self._required if spec.shape is None)
        return (
            self._info.batching
            and shapes.keys() == {spec.name for spec in self._required}
            and all(len(shapes[name]) == MERGED_RANK for name in any_rank)
            and len({shape[0] for shape in shapes.values()}) == 1
            and all(0 not in shape for shape in shapes.values())
            and (not self._info.batching_aligned or self._is_aligned(shapes))
        )

    def _is_aligned(self, shapes: dict[str, Shape]) -> bool:
        free = {
            (axis, shapes[spec.name][axis])
            for spec in self._required
            for axis, size in enumerate(spec.shape or (FREE,) * MERGED_RANK)
            if size == FREE
        }
        return len(free) == len(dict(free))
