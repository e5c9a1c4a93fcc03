"""Orders layers by the error that quantizing each adds, for the work that it saves."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.tuning.int8.layers import Layer
from tensorkiln.compiler.tuning.int8.quantizer import Quantizer, switch_of
from tensorkiln.tensors import Tensors

_MOST_RUNS = 8


@dataclass(frozen=True)
class Ranking:
    layers: list[Layer]
    """The most harmless first."""
    noise: list[float]
    """At [n], the expected error with the first n quantized. Only its proportions are reliable."""


def rank(quantizer: Quantizer, runs: Sequence[Tensors], seconds: float) -> Ranking:
    """`seconds` is CPU time, so a busy machine ranks as well as an idle one."""
    layers, engine = quantizer.layers, quantizer.with_switches()

    def outputs(inputs: Tensors, quantized: Sequence[Layer]) -> Tensors:
        switches = {switch_of(layer): np.array(layer in quantized) for layer in layers}
        return engine.run(inputs | switches, spread=True)

    outputs(runs[0], ())
    start = time.process_time()
    references = [outputs(inputs, ()) for inputs in runs[:_MOST_RUNS]]
    affordable = int(seconds * len(references) / (time.process_time() - start))
    references = references[: max(1, affordable // len(layers))]
    # A model too slow to try layer by layer is tried in runs of neighbours.
    size = -(-len(layers) // max(affordable, 2))
    variances: dict[Layer, float] = {}
    for group in (layers[first : first + size] for first in range(0, len(layers), size)):
        pairs = zip(runs, references, strict=False)
        variance = np.mean([_variance(outputs(inputs, group), right) for inputs, right in pairs])
        work = sum(map(quantizer.work_of, group))
        variances |= {layer: float(variance) * quantizer.work_of(layer) / work for layer in group}

    ordered = sorted(layers, key=lambda layer: variances[layer] / quantizer.work_of(layer))
    totals = itertools.accumulate((variances[layer] for layer in ordered), initial=0.0)
    return Ranking(ordered, [total**0.5 for total in totals])


def _variance(results: Tensors, references: Tensors) -> float:
    """The squared relative error, of the output that is hit hardest."""
    shares = [0.0]
    for name, right in references.items():
        if right.dtype.kind == "f" and right.shape == results[name].shape:
            finite = np.isfinite(right) & np.isfinite(results[name])
            a, b = (each[finite].astype(np.float64) for each in (results[name], right))
            shares.append(np.square(a - b).sum() / max(np.square(b).sum(), 1e-30))
    return max(shares)
