"""What the proof knows of a size and of a tensor."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

import onnx

from tensorkiln.tensors import Array

_ROWS = "rows"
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
        return cls(1, (f"s{next(_serial)}",))

    @property
    def has_rows(self) -> bool:
        return _ROWS in self.symbols

    @property
    def number(self) -> int | None:
        return None if self.symbols else self.factor

    def __mul__(self, other: "Size") -> "Size":
        return Size(self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))

    def over(self, other: "Size") -> "Size | None":
        """The quotient, if it is sure to be whole."""
        left = Counter(self.symbols)
        left.subtract(other.symbols)
        if not other.factor or self.factor % other.factor or any(n < 0 for n in left.values()):
            return None
        return Size(self.factor // other.factor, tuple(sorted(left.elements())))


ONE = Size(1)
ROWS = Size(1, (_ROWS,))


def product(sizes: Iterable[Size]) -> Size:
    return reduce(Size.__mul__, sizes, ONE)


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
