"""The designs that are tried on a CPU."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import onnx

from tensorkiln.compiler.designs import ALL, EXTENDED, OPENVINO, Design
from tensorkiln.compiler.rewrites import rewritten
from tensorkiln.compiler.rewrites.fusion import fuse, may_be_transformer
from tensorkiln.compiler.tuning.contest import Contest
from tensorkiln.compiler.tuning.int8.search import challenge_with_int8
from tensorkiln.compiler.workshop import Workshop
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.hints import hints_of

# Below this, the request around a run costs more than any design could save on it.
_WORTHWHILE_SECONDS = 0.0005
_HINTS = {"bf16": "bf16", "fp16": "f16"}


def challenge_on_cpu(contest: Contest) -> None:
    workshop, first = contest.workshop, contest.best.design
    model, tolerance = workshop.imported.model, workshop.task.options.tolerance
    if contest.timing.seconds[1] < _WORTHWHILE_SECONDS and not tolerance:
        return
    openvino = Design(OPENVINO, first.source, ALL, "cpu", OPENVINO)
    if obstacle := _obstacle_to_openvino(workshop):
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


def _obstacle_to_openvino(workshop: Workshop) -> str | None:
    """It computes in 32 bits whatever the model says, which trials need not reveal."""
    model, signature = workshop.imported.model, workshop.trials.signature
    if not find_spec(OPENVINO):
        return "not installed; the `openvino` extra brings it"
    if workshop.precision != "fp32" or _has_doubles(model) or _has_wide_integers(model):
        return "it would not keep to the model's own types"
    if not workshop.steady:
        return "which ops run, or on what sizes, depends on the inputs' values"
    ids = hints_of(model).table_sizes
    for spec in (spec for spec in signature.inputs if not spec.unused):
        if spec.optional or spec.shape is None:
            return f"input {spec.name!r} is optional or of any rank"
        is_small = spec.name in ids or "mask" in spec.name.lower()
        if spec.datatype not in ("FP32", "BOOL", "UINT8") and not (
            is_small and spec.dtype.kind == "i"
        ):
            return f"it would not keep to the type of input {spec.name!r}"
    return None


def _has_wide_integers(model: onnx.ModelProto) -> bool:
    """Those that floats are cast to, as timestamps are, and those that are hashed."""
    kind = onnx.TensorProto
    varying = {value.name for value in model.graph.input}
    floats = {v.name for v in model.graph.input if v.type.tensor_type.elem_type == kind.FLOAT}
    for node in model.graph.node:
        if node.op_type in ("Shape", "Size"):
            continue
        widens = walk.attribute(node, "to") in (kind.INT64, kind.UINT64)
        if (widens and node.input[0] in floats) or (
            node.op_type == "Mod" and node.input[0] in varying
        ):
            return True
        for names in (varying, floats):
            if names.intersection(node.input):
                names.update(node.output)
    return False


def _has_doubles(model: onnx.ModelProto) -> bool:
    double = onnx.TensorProto.DOUBLE
    return any(walk.attribute(node, "to") == double for node in model.graph.node) or any(
        tensor.data_type == double for tensor in walk.all_tensors(model)
    )
