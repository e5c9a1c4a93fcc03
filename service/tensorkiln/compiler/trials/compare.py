"""The error between results and their references."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.tensors import DATATYPES, FLOATS, Array, Tensors

LIMIT = 1e-4
# These types cannot hold a number to LIMIT in the first place, and get 8 units in the last place.
_HALF_LIMITS = {"FP16": 2**-7, "BF16": 2**-4}

_MASK_FILL = 1e9
# Columns count as of another scale when their sizes leave a gap of this factor.
_SCALE_GAP = 8
# A column is never judged as smaller than this share of the output's scale, or of 1 if that is
# less. Sigmoid and its kin are exact to 1e-7 absolutely, not relatively.
_SMALLEST_SCALE = 1e-2
# With fewer values, a column may be small by chance.
_FEWEST_VALUES = 4


@dataclass(frozen=True)
class Difference:
    output: str
    error: float
    limit: float
    case: int | None
    """The index of the worst, unless the error shows only over all of them."""

    @property
    def acceptable(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"output {self.output!r} differs in shape, in an exact value or in a NaN"
        return (
            f"output {self.output!r} is off by {self.error:.2g}, over the limit of {self.limit:.2g}"
        )


def worst_difference(
    results: Iterable[Tensors], references: Sequence[Tensors], tolerance: float | None = None
) -> Difference:
    """Over all cases and outputs, the difference that comes nearest its limit or farthest past.

    No result is kept, so a generator of them takes the memory of one.
    """
    gauges = [
        _Gauge(name, [each[name] for each in references], tolerance) for name in references[0]
    ]
    for case, result in zip(range(len(references)), results, strict=True):
        for gauge in gauges:
            gauge.add(case, result[gauge.name])
    differences = (gauge.difference() for gauge in gauges)
    return max(differences, key=lambda difference: difference.error / difference.limit)


class _Gauge:
    """The error of one output."""

    def __init__(self, name: str, references: list[Array], tolerance: float | None) -> None:
        self.name, self._references = name, references
        self._limit = tolerance or _HALF_LIMITS.get(DATATYPES[references[0].dtype], LIMIT)
        self._error = 0.0
        self._case: int | None = None
        self._axes = _fixed_axes(references)
        self._gaps: dict[int, Array] = {}
        """Along each of those axes, the widest gap in each column."""

    def add(self, case: int, result: Array) -> None:
        error = self._measure(result, self._references[case])
        if error > self._error:
            self._error, self._case = error, case

    def difference(self) -> Difference:
        errors = (
            error
            for axis, gaps in self._gaps.items()
            for error in _column_errors(self._references, axis, gaps)
        )
        if (error := max(errors, default=0.0)) > max(self._error, self._limit):
            return Difference(self.name, error, self._limit, None)
        return Difference(self.name, max(error, self._error), self._limit, self._case)

    def _measure(self, result: Array, reference: Array) -> float:
        if result.shape != reference.shape or result.dtype != reference.dtype:
            return math.inf
        if np.array_equal(result, reference):
            return 0.0
        if DATATYPES[reference.dtype] not in FLOATS:
            return math.inf
        special = _is_special(reference)
        got, wanted = (each[special].astype(np.float64) for each in (result, reference))
        if not np.allclose(got, wanted, rtol=self._limit, atol=0, equal_nan=True):
            return math.inf
        a, b = _zeroed(result, special), _zeroed(reference, special)
        if not np.isfinite(a).all():
            return math.inf
        gap = np.abs(a - b)
        for axis in self._axes:
            self._gaps[axis] = np.maximum(self._gaps.get(axis, 0), _peaks(gap, axis))
        return _error(gap, b, scale=max(np.abs(a).max(), np.abs(b).max()))


def _is_special(reference: Array) -> Array:
    """Where it is not finite, or is the fill of a mask."""
    return ~(np.abs(reference) < np.float32(_MASK_FILL))


def _zeroed(array: Array, special: Array) -> Array:
    """In 32 bits at least. No more are needed: the difference of near numbers is exact."""
    return np.where(special, np.float32(0), array)


def _error(gap: Array, reference: Array, scale: float) -> float:
    if not gap.any():
        return 0.0
    size = _norm(reference, scale)
    return max(_norm(gap, scale) / size if size else math.inf, float(gap.max() / scale))


def _norm(array: Array, scale: float) -> float:
    # Scaled first, so that squaring neither overflows nor vanishes.
    values = np.ravel(array / scale)
    return math.sqrt(np.einsum("i,i", values, values, dtype=np.float64))


def _fixed_axes(references: list[Array]) -> list[int]:
    """Those with the same columns in every case. The first is for rows, unless it is alone."""
    shapes = {each.shape for each in references}
    if len(set(map(len, shapes))) > 1:
        return []
    widths = [set(sizes) for sizes in zip(*shapes, strict=True)]
    axes = range(len(widths) > 1, len(widths))
    return [axis for axis in axes if len(widths[axis]) == 1 and min(widths[axis]) > 1]


def _column_errors(references: list[Array], axis: int, gaps: Array) -> Iterator[float]:
    """Judge small columns apart from large ones, such as scores beside boxes."""
    scales, nonzero = np.zeros_like(gaps), np.zeros(len(gaps), np.int64)
    for reference in references:
        sizes = np.abs(_zeroed(reference, _is_special(reference)))
        scales = np.maximum(scales, _peaks(sizes, axis))
        nonzero += np.count_nonzero(sizes, _other_axes(sizes, axis))
    values = sum(each.size for each in references) // len(gaps)
    if values < _FEWEST_VALUES:
        return
    floor = _SMALLEST_SCALE * min(1.0, float(scales.max()))
    # A column that is mostly zero, as after a ReLU, shows nothing of its scale.
    columns = np.flatnonzero(nonzero * 2 >= values)
    columns = columns[np.argsort(scales[columns])]
    breaks = np.flatnonzero(scales[columns[1:]] > _SCALE_GAP * scales[columns[:-1]]) + 1
    for group in np.split(columns, breaks) if len(columns) else ():
        yield float(gaps[group].max()) / max(float(scales[group].max()), floor)


def _peaks(sizes: Array, axis: int) -> Array:
    return np.asarray(sizes.max(_other_axes(sizes, axis), initial=0))


def _other_axes(array: Array, axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(array.ndim) if other != axis)
