"""Whether an engine's answers are good enough: the same as the original's, or within tolerance."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from tensorkiln.compiler.trials.cases import Case, shapes_of
from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Runner
from tensorkiln.tensors import Tensors, copied


@dataclass(frozen=True)
class Judgement:
    cases: int
    error: float | None
    """None where it is not a matter of degree."""
    fault: str | None
    tolerance: float | None
    agreement: float | None


def judge(engine: Runner, cases: Sequence[Case], tolerance: float | None = None) -> Judgement:
    scores = _scores_output(cases) if tolerance else None
    same_class: list[bool] = []

    def results() -> Iterator[Tensors]:
        for number, case in enumerate(cases):
            # An engine may have other kernels for one core than for all.
            result = engine.run(copied(case.inputs), spread=number % 4 != 0)
            if scores and result[scores].shape == case.outputs[scores].shape:
                same_class.extend(result[scores].argmax(1) == case.outputs[scores].argmax(1))
            yield result

    difference = worst_difference(results(), [case.outputs for case in cases], tolerance)
    where = "" if difference.case is None else f", on {cases[difference.case].label}"
    return Judgement(
        cases=len(cases),
        error=difference.error if math.isfinite(difference.error) else None,
        fault=None if difference.acceptable else f"{difference}{where}",
        tolerance=tolerance,
        agreement=float(np.mean(same_class)) if same_class else None,
    )


def missed_refusal(engine: Runner, refused: Sequence[Tensors]) -> str | None:
    for inputs in refused:
        with suppress(InferenceFailed):
            engine.run(inputs, spread=True)
            return f"answers for {shapes_of(inputs)}, unlike the original"
    return None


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


def _scores_output(cases: Sequence[Case]) -> str | None:
    """The first that is a matrix of floats is taken for the scores of classes."""
    for name in cases[0].outputs:
        arrays = (case.outputs[name] for case in cases)
        if all(each.dtype.kind == "f" and each.ndim == 2 and each.shape[1] > 1 for each in arrays):
            return name
    return None
