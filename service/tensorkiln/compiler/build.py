"""From a portable model to the quickest proven engine for this machine."""

from pathlib import Path

from tensorkiln.compiler import backing, batching
from tensorkiln.compiler.designs import LADDER, Design
from tensorkiln.compiler.inspection import describe
from tensorkiln.compiler.tuning import CHALLENGES, Contest
from tensorkiln.compiler.workshop import Proven, Workshop
from tensorkiln.documents import MODEL_FILE, Build
from tensorkiln.errors import VerificationFailed


def build(workshop: Workshop, folder: Path, artefacts: Path) -> Build:
    """Leave the engine in `folder`, or no folder if the portable model is to be the engine."""
    task, trials, report = workshop.task, workshop.trials, workshop.report
    first = _boldest_that_holds(workshop)
    with workshop.stage("batching"):
        if "batching" in task.crashed:
            verdict = batching.Verdict(False, "the runtime crashed on a trial batch")
        else:
            verdict = batching.prove(workshop.imported, trials, task.options)
    if first is None:
        report.verification = trials.verification(error=None)
        describe.describe_first(workshop, workshop.imported.folder, LADDER[-1], artefacts)
        info = workshop.plain.model_copy(update={"batching_reason": verdict.reason})
        return Build(engine=info, report=report)
    describe.describe_first(
        workshop, first.built.folder, first.built.design.optimization, artefacts
    )

    best, most_values, provisional = first, None, False
    if "tune" not in task.crashed:
        with workshop.stage("tune"):
            contest = Contest(workshop, first, batching=verdict.batching)
            if task.options.optimize == "all":
                CHALLENGES[task.device](contest)
        best, provisional = contest.best, contest.provisional
        if (
            task.device == "cpu"
            and not contest.timing.busy
            and (rows := contest.timing.enough_rows)
        ):
            most_values = rows * contest.stopwatch.item_values
    if best is not first:
        describe.describe_winner(workshop, best.built, artefacts)

    tolerance = task.options.tolerance if best.built.design.lowered_to else None
    with workshop.stage("batching"):
        verdict = batching.confirm(verdict, best.built.engine, trials, tolerance)
    best.candidate.chosen = True
    _record_verification(workshop, best, tolerance)
    info = best.built.info
    if best.built.design.needs_backing:
        info = backing.back(workshop, best.built, first.built.folder)
    best.built.folder.rename(folder)
    settled = {
        "batching": verdict.batching,
        "batching_reason": verdict.reason,
        "batching_aligned": verdict.aligned,
        "most_values": most_values,
    }
    return Build(engine=info.model_copy(update=settled), report=report, provisional=provisional)


def _boldest_that_holds(workshop: Workshop) -> Proven | None:
    """None if nothing can be proven. `trials.unverifiable` then says why."""
    task, trials = workshop.task, workshop.trials
    start = [optimization.name for optimization in LADDER].index(task.options.optimize)
    # Each crash of an earlier attempt costs one rung.
    rungs = LADDER[start + task.crashed.count("optimize") + task.crashed.count("verify") :]
    if not rungs:
        trials.unverifiable = "the runtime crashed on every attempt to build an engine"
    if trials.unverifiable:
        return None
    for rung in rungs:
        design = Design(rung.name, lambda: workshop.imported.folder / MODEL_FILE, rung)
        if proven := workshop.attempt(design):
            return proven
    fault = workshop.report.candidates[-1].rejected
    if task.device == "cuda":
        raise VerificationFailed(
            f"even unoptimized, the GPU gives other answers: {fault}. Upload with device=cpu"
        )
    trials.unverifiable = f"not even an unoptimized copy agrees: {fault}"
    return None


def _record_verification(workshop: Workshop, best: Proven, tolerance: float | None) -> None:
    judgement = best.judgement
    workshop.report.verification = verification = workshop.trials.verification(judgement.error)
    verification.cases = judgement.cases
    if tolerance:
        verification.inputs, verification.tolerance = "samples", tolerance
        verification.agreement = judgement.agreement
