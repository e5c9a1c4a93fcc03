"""What the proof knows of a size and of a tensor."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self

import onnx

from tensorkiln.tensors import Array

_ROWS, _SIGNED = "rows", "integer"
_serial = itertools.count()


class Coupled(Exception):
    """Why the rows could not be shown to be independent."""


@dataclass(frozen=True)
class Size:
    """An integer as a product. Any other arithmetic gives a new symbol of unknown value."""

    factor: int
    symbols: tuple[str, ...] = ()

    @classmethod
    def unknown(cls) -> Self:
        """Some dimension."""
        return cls(1, (f"size{next(_serial)}",))

    @classmethod
    def any_integer(cls) -> Self:
        return cls(1, (f"{_SIGNED}{next(_serial)}",))

    def clipped(self, most: int) -> "Size":
        """The smaller of the two, as when a table of positions is cut to the input's length."""
        return Size(1, (f"{self._clipping}{most})",))

    def is_clipped(self, whole: "Size") -> bool:
        only = self.symbols[0] if self.factor == len(self.symbols) == 1 else ""
        return only.startswith(whole._clipping)

    @property
    def _clipping(self) -> str:
        return f"min({self.factor}*{'*'.join(self.symbols)},"

    @property
    def is_natural(self) -> bool:
        """Whether it cannot be negative."""
        return self.factor >= 0 and not any(each.startswith(_SIGNED) for each in self.symbols)

    @property
    def has_rows(self) -> bool:
        return _ROWS in self.symbols

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: "Size") -> "Size":
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())

    def over(self, other: "Size") -> "Size | None":
        """The quotient, if it is sure to be whole."""
        left = Counter(self.symbols)
        left.subtract(other.symbols)
        if not other.factor or self.factor % other.factor or any(n < 0 for n in left.values()):
            return None
        return Size(self.factor // other.factor, tuple(sorted(left.elements())))


ZERO = Size(0)
ONE = Size(1)
ROWS = Size(1, (_ROWS,))


def product(sizes: Iterable[Size]) -> Size:
    return reduce(Size.__mul__, sizes, ONE)


def broadcast_size(a: Size, b: Size) -> Size:
    if a == b or ONE in (a, b):
        return b if a == ONE else a
    if a.is_clipped(b) or b.is_clipped(a):
        return b if a.is_clipped(b) else a
    if a.has_rows or b.has_rows:
        raise Coupled("lines the rows up with another dimension")
    return next((size for size in (a, b) if not size.symbols), None) or Size.unknown()


def broadcast(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    padded = ([ONE] * (rank - len(shape)) + list(shape) for shape in shapes)
    return tuple(reduce(broadcast_size, sizes) for sizes in zip(*padded, strict=True))


@dataclass(frozen=True)
class Numbering:
    """Each value is its row's number times `stride`, plus an offset that all rows share."""

    stride: Size
    below: Size
    """The offset is at least 0, and less than this."""
    first_only: bool = False
    """It holds for the first value along the last axis. The others are like any data."""


@dataclass(frozen=True)
class Fact:
    """A tensor with no row axis never depends on a request's values."""

    element_type: int
    shape: tuple[Size, ...] | None
    outer: Size = ONE
    """Where other axes were folded into the row axis, the size of those that came before it."""
    values: Array | None = None
    """For a small integer tensor, such as a shape: each element as a `Size`."""
    constant: onnx.TensorProto | None = None
    placed_by: str | None = None
    """The node that made its values depend on their row's place in the batch."""
    numbering: Numbering | None = None

    @property
    def axis(self) -> int | None:
        """The row axis."""
        return next((axis for axis, size in enumerate(self.shape or ()) if size.has_rows), None)

    @property
    def sizes(self) -> tuple[Size, ...]:
        if self.shape is None:
            raise Coupled("has a tensor of unknown rank")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def counts_rows(self) -> bool:
        """Whether the number of rows is among its values."""
        return self.values is not None and any(size.has_rows for size in self.values.flat)
