"""Sorts one engine's requests by shape, into groups of those that cost alike and may merge."""

import math
from typing import TypeAlias

from tensorkiln.documents import EngineInfo
from tensorkiln.runtimes.independence import Independence
from tensorkiln.tensors import Shape, Signature, Tensors

Shapes: TypeAlias = tuple[tuple[str, Shape], ...]

INLINE_SECONDS = 0.0003
"""A run this short costs less on the event loop than it would to hand to a thread."""
# Work shorter than this is not split between cores.
_SPLIT_SECONDS = 0.002
# Batches stop growing here: past it they gain nothing and hold up other requests.
_BATCH_SECONDS = 0.1
_REMEMBERED_SHAPES = 4096


class ShapeGroup:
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


class ShapeGroups:
    def __init__(self, info: EngineInfo, signature: Signature) -> None:
        self._info, self._independence = info, Independence(info, signature)
        self._places: dict[Shapes, tuple[ShapeGroup, int]] = {}
        self._merging: dict[Shapes, ShapeGroup] = {}

    def place(self, inputs: Tensors) -> tuple[ShapeGroup, int]:
        """The group for these inputs, and how many rows they count as."""
        shapes = tuple([(name, array.shape) for name, array in inputs.items()])
        return self._places.get(shapes) or self._new_place(shapes, inputs)

    def _new_place(self, shapes: Shapes, inputs: Tensors) -> tuple[ShapeGroup, int]:
        if len(self._places) == _REMEMBERED_SHAPES:
            self._places.clear()
            self._merging.clear()
        if rows := self._independence.rows(inputs):
            row_shapes = tuple(sorted((name, shape[1:]) for name, shape in shapes))
            values, most = sum(math.prod(shape) for _, shape in row_shapes), self._info.most_values
            group = ShapeGroup(merges=True, most_rows=most and max(1, most // values))
            place = self._merging.setdefault(row_shapes, group), rows
        else:
            place = ShapeGroup(merges=False), 1
        self._places[shapes] = place
        return place
