"""Sums up a tensor, in little memory and without overflow."""

import math
from collections.abc import Iterator

import numpy as np

from tensorkiln.tensors import Array
from tensorkiln.training.document import Histogram, Statistics

_BINS = 32
_CHUNK = 1 << 16


def statistics_of(array: Array) -> Statistics:
    values = np.ravel(array)
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    count, low, high = 0, math.inf, -math.inf
    for chunk in _finite_chunks(values):
        count += chunk.size
        low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
    if not count:
        return Statistics(non_finite=values.size)

    # A power of two, so that dividing by it is exact.
    unit = math.ldexp(0.5, math.frexp(max(-low, high))[1])
    edges = np.linspace(low / unit, high / unit, _BINS + 1 if low < high else 2) * unit
    edges[[0, -1]] = low, high
    total, squares, counts = 0.0, 0.0, np.zeros(edges.size - 1, np.int64)
    for chunk in _finite_chunks(values):
        counts += np.histogram(chunk, edges)[0]
        chunk /= unit
        total += float(chunk.sum())
        squares += float(np.square(chunk).sum())
    return Statistics(
        min=low,
        max=high,
        mean=total / count * unit,
        norm=math.sqrt(squares) * unit,
        non_finite=values.size - count,
        histogram=Histogram(edges=edges.tolist(), counts=counts.tolist()),
    )


def _finite_chunks(values: Array) -> Iterator[Array]:
    for start in range(0, values.size, _CHUNK):
        # Widening a signalling NaN counts as invalid.
        with np.errstate(invalid="ignore"):
            chunk = values[start : start + _CHUNK].astype(np.float64)
        if (finite := chunk[np.isfinite(chunk)]).size:
            yield finite
