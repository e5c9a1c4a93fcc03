"""Decides whether requests may share a run. Both the graph and the engine must say yes."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from tensorkiln.compiler.job import Task
from tensorkiln.compiler.rows import Coupled, prove_independent
from tensorkiln.compiler.trials.cases import Case, Trials
from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.documents import MERGED_RANK
from tensorkiln.errors import InferenceFailed
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.runtimes.engine import Engine
from tensorkiln.tensors import DATATYPES, FLOATS, FREE, Array, Signature, Tensors

_STACKED_SAMPLES = 8


@dataclass(frozen=True)
class Verdict:
    batching: bool
    reason: str
    aligned: bool = False


def prove(imported: Imported, trials: Trials, task: Task) -> Verdict:
    """What the graph says. It holds only once `confirm` has tried the final engine."""
    if "batching" in task.crashed:
        return Verdict(False, "the runtime crashed on a trial batch")
    if task.options.batching == "off":
        return Verdict(False, "turned off by batching=off")
    if trials.unverifiable:
        return Verdict(False, trials.unverifiable)
    try:
        aligned = _prove(imported.model, _at_one_rank(imported.signature))
    except Coupled as reason:
        return Verdict(False, str(reason))
    return Verdict(
        True, "rows are independent, by analysis of the graph and by running the engine", aligned
    )


def confirm(proof: Verdict, engine: Engine, trials: Trials, tolerance: float | None) -> Verdict:
    """`tolerance` is that of an engine whose precision was lowered."""
    signature = _at_one_rank(trials.signature)
    cases = [case for case in trials.cases if _fits(case, signature)]
    try:
        if proof.batching:
            check_by_running(engine, _stacked(cases) if tolerance else cases, tolerance)
    except Coupled as reason:
        return Verdict(False, str(reason))
    return proof


def _stacked(cases: list[Case]) -> list[Case]:
    """Some samples as one batch: a lower precision is not held to its tolerance on other inputs."""
    samples = [case for case in cases if case.real][:_STACKED_SAMPLES]
    if not samples or any(_rows_of(case.inputs | case.outputs) != 1 for case in samples):
        return []
    samples = samples * 2 if len(samples) == 1 else samples
    sides = [case.inputs for case in samples], [case.outputs for case in samples]
    inputs, outputs = (
        {name: np.concatenate([tensors[name] for tensors in side]) for name in side[0]}
        for side in sides
    )
    return [Case("a batch of samples", inputs, outputs)]


def _at_one_rank(signature: Signature) -> Signature:
    """A proof needs ranks. Where any is allowed it is made for the rank that gets merged."""
    matrix = {"shape": (FREE,) * MERGED_RANK}
    inputs = (s.model_copy(update=matrix) if s.shape is None else s for s in signature.inputs)
    return Signature(inputs=tuple(inputs), outputs=signature.outputs)


def _prove(model: onnx.ModelProto, signature: Signature) -> bool:
    """Return whether the proof had to assume that the inputs are aligned."""
    with suppress(Coupled):
        prove_independent(model, signature, aligned=False)
        return False
    prove_independent(model, signature, aligned=True)
    return True


def _fits(case: Case, signature: Signature) -> bool:
    specs = {spec.name: spec for spec in signature.required}
    return case.inputs.keys() == specs.keys() and all(
        specs[name].admits(array.shape) for name, array in case.inputs.items()
    )


def check_by_running(engine: Engine, cases: list[Case], tolerance: float | None = None) -> None:
    """A row must get the same answer alone, among its own kind, and among hostile rows."""
    batches = [case for case in cases if _rows_of(case.inputs | case.outputs) > 1][:4]
    if not batches:
        raise Coupled("no trial ran with several rows in every input and output")
    for case in batches:
        rows = _rows_of(case.inputs)
        for row in (0, rows - 1):
            try:
                alone = engine.run(_row(case.inputs, row), spread=True)
            except InferenceFailed as error:
                raise Coupled(f"a row cannot run alone: {error}") from None
            _require_same(alone, _row(case.outputs, row), f"alone, on {case.label}", tolerance)

    case = batches[0]
    if tolerance:
        # Kernels for other sizes round otherwise, which now shows.
        _require_same(engine.run(case.inputs, spread=True), case.outputs, "in a batch", tolerance)
    for intruder in (1e4, np.nan):
        hostile = {name: _surround(array, intruder) for name, array in case.inputs.items()}
        try:
            answer = _row(engine.run(hostile, spread=True), 0)
        except InferenceFailed:
            # That is safe: the rows of a batch that fails are run again one by one.
            continue
        _require_same(answer, _row(case.outputs, 0), "when the other rows change", tolerance)


def _rows_of(tensors: Tensors) -> int:
    counts = {len(array) if array.ndim else 0 for array in tensors.values()}
    return counts.pop() if len(counts) == 1 else 0


def _row(tensors: Tensors, row: int) -> Tensors:
    return {name: array[row : row + 1] for name, array in tensors.items()}


def _surround(array: Array, intruder: float) -> Array:
    """The first row, followed by as many others, unlike it and in range for their type."""
    floating = DATATYPES[array.dtype] in FLOATS
    others = np.full_like(array, intruder) if floating else np.flip(array)
    return np.concatenate([array[:1], others])


def _require_same(answer: Tensors, expected: Tensors, when: str, tolerance: float | None) -> None:
    difference = worst_difference([answer], [expected], tolerance)
    if not difference.acceptable:
        raise Coupled(f"a row's answer changes {when}: {difference}")
