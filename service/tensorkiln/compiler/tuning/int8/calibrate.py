"""Watches tensors on real inputs, and finds the grid of 256 values that suits each best."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.tuning.int8.layers import Layer
from tensorkiln.runtimes.engine import Runner
from tensorkiln.tensors import Array, Tensors

_KEPT_VALUES, _FEWEST_KEPT_ROWS = 200_000, 128
# How much of a channel's range is moved into the weights that read it (Xiao et al., SmoothQuant).
_STRENGTHS = (0.5, 0.65, 0.8)
# Cutting off rare extremes gives all other values a finer grid.
_SHARES_OF_RANGE = (1.0, 0.8, 0.6, 0.45, 0.3)
# A channel that was quiet in the samples need not stay so.
_QUIETEST_CHANNEL = 0.06
WEIGHT_LIMIT = 127


@dataclass(frozen=True)
class Observed:
    """One tensor, with its channels on the last axis."""

    low: Array
    high: Array
    rows: Array
    """A random choice."""
    rows_a_run: float


@dataclass(frozen=True)
class Grid:
    step: np.float32
    zero: np.uint8
    smoothing: Array | None = None
    """Each channel is divided by this first, and the weights that read it are multiplied."""


def observe(
    engine: Runner, channel_axes: Mapping[str, int], runs: Sequence[Tensors]
) -> dict[str, Observed]:
    """`engine` gives the named tensors as outputs. Those that are not finite are left out."""
    random = np.random.default_rng(0)
    seen: dict[str, list[tuple[Array, Array, Array, int]]] = defaultdict(list)
    for inputs in runs:
        tensors = inputs | engine.run(inputs, spread=True)
        for name, axis in channel_axes.items():
            if tensors[name].size:
                rows = np.moveaxis(tensors[name], axis, -1).reshape(-1, tensors[name].shape[axis])
                count = max(_KEPT_VALUES / rows.shape[1], _FEWEST_KEPT_ROWS) / len(runs)
                kept = rows[random.permutation(len(rows))[: math.ceil(count)]]
                seen[name].append((rows.min(axis=0), rows.max(axis=0), kept, len(rows)))
    observed = {}
    for name, sightings in seen.items():
        lows, highs, kept_rows, counts = zip(*sightings, strict=True)
        low, high = np.min(lows, axis=0), np.max(highs, axis=0)
        if np.isfinite([low, high]).all():
            observed[name] = Observed(low, high, np.concatenate(kept_rows), sum(counts) / len(runs))
    return observed


def best_grid(tensor: Observed, readers: Sequence[Layer], *, smooth: bool) -> Grid:
    """The one that is expected to disturb the readers' results least."""
    channels = len(tensor.low)
    if not readers or any(layer.is_grouped for layer in readers):
        return _best_range(tensor, np.ones(channels, np.float32), None)[1]
    peaks = np.concatenate([np.abs(layer.weight).max(axis=2) for layer in readers])
    gains = sum(np.einsum("oik,oik->i", layer.weight, layer.weight) for layer in readers)
    kernel = readers[0].weight.shape[2]
    energy = np.square(tensor.rows).mean(axis=0)
    reach = _floored(np.maximum(-tensor.low, tensor.high))
    leverage = _floored(peaks.max(axis=0))
    smoothings = [reach**s / leverage ** (1 - s) for s in _STRENGTHS] if smooth else []
    options = []
    for smoothing in (None, *smoothings):
        noise, grid = _best_range(tensor, np.asarray(gains), smoothing)
        factors = 1.0 if smoothing is None else smoothing
        steps = (peaks * factors).max(axis=1) / WEIGHT_LIMIT
        rounding = kernel * np.square(steps).sum() / 12 * (energy / np.square(factors)).sum()
        options.append((noise + float(rounding), grid))
    return min(options, key=lambda option: option[0])[1]


def _best_range(tensor: Observed, gains: Array, smoothing: Array | None) -> tuple[float, Grid]:
    factors = 1.0 if smoothing is None else smoothing
    rows, gains = tensor.rows / factors, gains * np.square(factors)
    low, high = (tensor.low / factors).min(initial=0), (tensor.high / factors).max(initial=0)
    options = []
    for share in _SHARES_OF_RANGE:
        step = np.float32(max(share * (high - low) / 255, 1e-12))
        zero = round(-share * low / step)
        errors = np.clip(np.rint(rows / step), -zero, 255 - zero) * step - rows
        noise = float(np.einsum("rc,rc->c", errors, errors) @ gains) / len(rows)
        options.append((noise, Grid(step, np.uint8(zero), smoothing)))
    return min(options, key=lambda option: option[0])


def _floored(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes, max(sizes.max() * _QUIETEST_CHANNEL, 1e-12)), np.float32)
