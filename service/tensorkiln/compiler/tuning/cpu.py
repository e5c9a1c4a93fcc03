"""The designs that are tried on a CPU."""

from dataclasses import replace
from functools import partial

from tensorkiln.compiler.designs import ALL, EXTENDED, OPENVINO, Design
from tensorkiln.compiler.rewrites import rewritten
from tensorkiln.compiler.rewrites.fusion import fuse, may_be_transformer
from tensorkiln.compiler.tuning import obstacles
from tensorkiln.compiler.tuning.contest import Contest
from tensorkiln.compiler.tuning.int8.search import challenge_with_int8

# Below this, the request around a run costs more than any design could save on it.
_WORTHWHILE_SECONDS = 0.0005
_HINTS = {"bf16": "bf16", "fp16": "f16"}


def challenge_on_cpu(contest: Contest) -> None:
    workshop, first = contest.workshop, contest.best.design
    model, tolerance = workshop.imported.model, workshop.task.options.tolerance
    if contest.timing.seconds[1] < _WORTHWHILE_SECONDS and not tolerance:
        return
    openvino = Design(OPENVINO, first.source, ALL, "cpu", OPENVINO)
    if obstacle := obstacles.to_openvino(workshop):
        workshop.enter(openvino, obstacle)
    # Only what is right at full precision is trusted with less.
    trusted = not obstacle and contest.challenge(openvino) is not None

    if tolerance and workshop.precision == "fp32":
        halves = [_try_half(contest, openvino, half, trusted=trusted) for half in _HINTS]
        bases = [*filter(None, halves), (openvino if trusted else first, 0.0)]
        challenge_with_int8(contest, bases)
    if contest.best.design.lowered_to:
        return
    if first.optimization is ALL and any(node.op_type == "Conv" for node in model.graph.node):
        # The level above changes the layout of convolutions, which does not always pay.
        contest.challenge(replace(first, name=EXTENDED.name, optimization=EXTENDED))
    if may_be_transformer(model):
        source = partial(rewritten, first.source(), fuse)
        contest.challenge(replace(first, name=f"{first.name}, fused", source=source))


def _try_half(
    contest: Contest, base: Design, precision: str, *, trusted: bool
) -> tuple[Design, float] | None:
    """The design and its error, if that is within the tolerance."""
    settings: dict[str, str | int] = {"INFERENCE_PRECISION_HINT": _HINTS[precision]}
    design = replace(
        base, name=f"{base.name}, {precision}", lowered_to=precision, settings=settings
    )
    if not trusted:
        contest.workshop.enter(design, "on a CPU this takes OpenVINO, which was ruled out")
    elif not _has_arithmetic(precision):
        contest.workshop.enter(design, f"this CPU has no {precision} arithmetic")
    elif proven := contest.challenge(design):
        return design, proven.judgement.error or 0.0
    return None


def _has_arithmetic(precision: str) -> bool:
    from tensorkiln.runtimes.openvino import core

    return precision.upper() in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
