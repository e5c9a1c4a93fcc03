"""The error between results and their references."""

import math
from collections.abc import Iterator, Sequence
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
    results: Sequence[Tensors], references: Sequence[Tensors], tolerance: float | None = None
) -> Difference:
    """Over all cases and outputs, the difference that comes nearest its limit or farthest past."""
    differences = []
    for name, example in references[0].items():
        pairs = [(got[name], want[name]) for got, want in zip(results, references, strict=True)]
        limit = tolerance or _limit_for(example)
        differences.append(Difference(name, _output_error(pairs, limit), limit))
    return max(differences, key=lambda difference: difference.error / difference.limit)


def _limit_for(reference: Array) -> float:
    return _HALF_LIMITS.get(DATATYPES[reference.dtype], LIMIT)


def _output_error(pairs: list[tuple[Array, Array]], limit: float) -> float:
    if any(a.shape != b.shape or a.dtype != b.dtype for a, b in pairs):
        return math.inf
    if all(np.array_equal(a, b) for a, b in pairs):
        return 0.0
    if DATATYPES[pairs[0][1].dtype] not in FLOATS:
        return math.inf

    ordinary = []
    for result, reference in pairs:
        a, b = result.astype(np.float64), reference.astype(np.float64)
        special = ~(np.abs(b) < _MASK_FILL)
        matches = np.allclose(a[special], b[special], limit, 0, equal_nan=True)
        if not matches or not np.isfinite(a[~special]).all():
            return math.inf
        ordinary.append((np.where(special, 0, a), np.where(special, 0, b)))
    return max([*(_error(a, b) for a, b in ordinary), *_small_column_errors(ordinary)])


def _error(a: Array, b: Array) -> float:
    if np.array_equal(a, b):
        return 0.0
    # Scaled first, so that squaring neither overflows nor vanishes.
    scale = max(np.abs(a).max(), np.abs(b).max())
    gap, size = (a - b) / scale, np.linalg.norm(b / scale)
    return float(max(np.linalg.norm(gap) / size if size else math.inf, np.abs(gap).max()))


def _small_column_errors(pairs: list[tuple[Array, Array]]) -> Iterator[float]:
    """Judge small columns apart from large ones (scores beside boxes), along any fixed axis."""
    ranks = {b.ndim for _, b in pairs}
    rank = ranks.pop()
    for axis in range(min(1, rank - 1), rank) if rank and not ranks else ():
        widths = {b.shape[axis] for _, b in pairs}
        if len(widths) > 1 or (width := widths.pop()) < 2:
            continue
        a, b = (
            np.concatenate([np.moveaxis(each, axis, -1).reshape(-1, width) for each in side])
            for side in zip(*pairs, strict=True)
        )
        if len(b) < _FEWEST_VALUES or not b.any():
            continue
        scales, gaps = np.abs(b).max(axis=0), np.abs(a - b).max(axis=0)
        floor = _SMALLEST_SCALE * min(1.0, scales.max())
        # A column that is mostly zero, as after a ReLU, shows nothing of its scale.
        columns = np.flatnonzero(np.count_nonzero(b, axis=0) * 2 >= len(b))
        columns = columns[np.argsort(scales[columns])]
        breaks = np.flatnonzero(scales[columns[1:]] > _SCALE_GAP * scales[columns[:-1]]) + 1
        for group in np.split(columns, breaks) if len(columns) else ():
            yield float(gaps[group].max() / max(scales[group].max(), floor))
