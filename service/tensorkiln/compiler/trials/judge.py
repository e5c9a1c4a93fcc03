"""Whether an engine's answers are good enough: the same as the original's, or within tolerance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.trials.cases import Case
from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.runtimes.engine import Runner
from tensorkiln.tensors import Tensors


@dataclass(frozen=True)
class Judgement:
    cases: int
    error: float | None
    """None where it is not a matter of degree."""
    fault: str | None
    agreement: float | None = None


def judge(engine: Runner, cases: Sequence[Case], tolerance: float | None = None) -> Judgement:
    results = [engine.run(case.inputs, spread=i % 4 != 0) for i, case in enumerate(cases)]
    references = [case.outputs for case in cases]
    difference = worst_difference(results, references, tolerance)
    fault = None
    if not difference.acceptable:
        pairs = zip(cases, results, strict=True)
        wrong = (
            c for c, r in pairs if not worst_difference([r], [c.outputs], tolerance).acceptable
        )
        fault = str(difference) + next((f", on {case.label}" for case in wrong), "")
    error = difference.error if math.isfinite(difference.error) else None
    return Judgement(len(cases), error, fault, tolerance and _top1_agreement(results, references))


def breakdown(engine: Runner, cases: Sequence[Case]) -> str | None:
    """Made-up inputs say little about the error of a lower precision, but do show a collapse."""
    for case in cases:
        for name, result in engine.run(case.inputs, spread=True).items():
            right = case.outputs[name]
            if result.shape != right.shape:
                return f"output {name!r} has another shape, on {case.label}"
            if right.dtype.kind == "f" and (np.isfinite(right) & ~np.isfinite(result)).any():
                return f"output {name!r} overflows, on {case.label}"
    return None


def _top1_agreement(results: Sequence[Tensors], references: Sequence[Tensors]) -> float | None:
    """The first output that is a matrix of floats is taken for the scores of classes."""
    for name, example in references[0].items():
        if example.dtype.kind == "f" and example.ndim == 2 and example.shape[1] > 1:
            pairs = [(a[name], b[name]) for a, b in zip(results, references, strict=True)]
            if all(a.shape == b.shape and b.ndim == 2 and b.size for a, b in pairs):
                same = np.concatenate([a.argmax(axis=1) == b.argmax(axis=1) for a, b in pairs])
                return float(same.mean())
    return None
