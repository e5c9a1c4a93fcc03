"""From a portable model to the quickest proven engine for this machine."""

from tensorkiln.compiler import backing, batching
from tensorkiln.compiler.designs import LADDER, Design, Optimization
from tensorkiln.compiler.inspection.describe import describe_first, describe_winner
from tensorkiln.compiler.job import ENGINE_FOLDER
from tensorkiln.compiler.tuning import tune
from tensorkiln.compiler.workshop import Proven, Workshop
from tensorkiln.documents import MODEL_FILE, Build, Device
from tensorkiln.errors import VerificationFailed
from tensorkiln.report import Verification
from tensorkiln.runtimes import ort


def build(workshop: Workshop) -> Build:
    """Leave the engine in the job's folder, or none if the portable model is to be the engine."""
    trials, journal = workshop.trials, workshop.journal
    ladder = _ladder(workshop)
    first = None if trials.unverifiable else _boldest_that_holds(workshop, ladder)
    with journal.stage("batching"):
        verdict = batching.prove(workshop.imported, trials, workshop.task)
    if first is None:
        return _unverified(workshop, ladder[-1], verdict)

    describe_first(workshop, first.design, first.folder)
    best, provisional, most_values = tune(workshop, first, batching=verdict.batching)
    if best is not first:
        describe_winner(workshop, best)
    with journal.stage("batching"):
        verdict = batching.confirm(verdict, best.engine, trials, best.judgement.tolerance)
    best.candidate.chosen = True
    journal.report.verification = _verification(workshop, best)
    settled = {
        "batching": verdict.batching,
        "batching_reason": verdict.reason,
        "batching_aligned": verdict.aligned,
        "most_values": most_values,
    }
    info = workshop.info_of(best.design).model_copy(update=settled)
    if best.design.needs_backing:
        info = backing.back(info, best, first.folder, trials)
    best.folder.rename(journal.folder / ENGINE_FOLDER)
    return Build(engine=info, report=journal.report, provisional=provisional)


def _ladder(workshop: Workshop) -> list[Design]:
    """The plain designs, boldest first. Below those for a GPU, the CPU may take over."""
    task, model = workshop.task, workshop.imported.folder / MODEL_FILE
    devices: list[Device] = [task.device]
    # Some ops exist on the GPU only.
    runs_on_cpu = ort.PROVIDERS["cuda"] not in workshop.imported.reference.session.get_providers()
    may_leave_gpu = runs_on_cpu and not (task.options.needs_gpu or workshop.trials.unverifiable)
    if task.device == "cuda" and may_leave_gpu:
        devices.append("cpu")
    start = [level.name for level in LADDER].index(task.options.optimize)

    def name(level: Optimization, device: Device) -> str:
        return level.name if device == task.device else f"{level.name}, on the CPU"

    return [
        Design(name(level, device), lambda: model, level, device)
        for device in devices
        for level in LADDER[start:]
    ]


def _boldest_that_holds(workshop: Workshop, ladder: list[Design]) -> Proven | None:
    """None if nothing can be proven. `trials.unverifiable` then says why."""
    crashes = sum(map(workshop.task.crashed.count, ("optimize", "verify")))
    # Each crash of an earlier attempt costs one rung.
    for design in ladder[:crashes]:
        workshop.enter(design, "left out after a crash of the runtime")
    for design in ladder[crashes:]:
        if proven := workshop.attempt(design):
            return proven
    fault = workshop.journal.report.candidates[-1].rejected
    if crashes >= len(ladder):
        workshop.trials.unverifiable = "the runtime crashed on every attempt to build an engine"
    elif ladder[-1].device == "cuda":
        raise VerificationFailed(
            f"even unoptimized, the GPU gives other answers: {fault}. Upload with device=cpu"
        )
    else:
        workshop.trials.unverifiable = f"not even an unoptimized copy agrees: {fault}"
    return None


def _unverified(workshop: Workshop, design: Design, verdict: batching.Verdict) -> Build:
    """The portable model as it is, and so without the alarms that a design adds."""
    report = workshop.journal.report
    report.verification = workshop.trials.verification(error=None)
    describe_first(workshop, design, workshop.imported.folder)
    changes = {"checks_indexes": False, "batching_reason": verdict.reason}
    return Build(engine=workshop.info_of(design).model_copy(update=changes), report=report)


def _verification(workshop: Workshop, best: Proven) -> Verification:
    judgement = best.judgement
    verification = workshop.trials.verification(judgement.error)
    verification.cases = judgement.cases
    if judgement.tolerance:
        verification.inputs, verification.tolerance = "samples", judgement.tolerance
        verification.agreement = judgement.agreement
    return verification
