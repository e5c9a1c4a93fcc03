"""Which tensors of an ONNX graph belong to a training optimizer, by their names and their uses."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.training.document import UNKNOWN
from tensorkiln.training.vocabulary import setting_kind


class Role(NamedTuple):
    group: Literal["hyperparameter", "state", "accumulator", "other"]
    kind: str
    parameter: str | None = None
    optimizer: str | None = None
    """The optimizer that a tensor in this role proves."""


class OptimizerOp(NamedTuple):
    optimizer: str
    leading: tuple[str, ...]
    """The kinds of the inputs that all weights share."""
    repeated: tuple[str, ...]
    """The kinds of those that come once for each weight."""
    order: Literal["single", "by_kind", "by_weight"] = "single"


_ONNX, _ORT = "ai.onnx.preview.training", "com.microsoft"
_RATE_AND_STEP, _PLAIN = ("learning_rate", "step"), ("weight", "gradient")
_MOMENTS = (*_PLAIN, "first_moment", "second_moment")
OPTIMIZER_OPS = {
    (_ONNX, "Adam"): OptimizerOp("adam", _RATE_AND_STEP, _MOMENTS, "by_kind"),
    (_ONNX, "Adagrad"): OptimizerOp(
        "adagrad", _RATE_AND_STEP, (*_PLAIN, "sum_of_squares"), "by_kind"
    ),
    (_ONNX, "Momentum"): OptimizerOp("sgd", _RATE_AND_STEP, (*_PLAIN, "momentum"), "by_kind"),
    (_ORT, "AdamOptimizer"): OptimizerOp("adam", _RATE_AND_STEP, _MOMENTS),
    (_ORT, "AdamWOptimizer"): OptimizerOp("adamw", _RATE_AND_STEP, _MOMENTS),
    (_ORT, "LambOptimizer"): OptimizerOp(
        "lamb", ("", "loss_scale", "", *_RATE_AND_STEP), (*_MOMENTS, ""), "by_weight"
    ),
    (_ORT, "SGDOptimizer"): OptimizerOp("sgd", ("learning_rate",), _PLAIN),
    (_ORT, "SGDOptimizerV2"): OptimizerOp("sgd", ("learning_rate",), _PLAIN),
}

# PopART's hyperparameters, by the optimizer that they prove.
_STEMS = {
    "sgd": "scaledLearningRate[012]|weightDecayScaleFactor0|scaledWeightDecay1"
    "|dampeningScaleFactor[12]|scaledMomentum[12]|sgdWeightDecay|sgdMomentum"
    "|nesterovGradScaleFactor[12]|nesterovDampeningScaleFactor[12]",
    "adam": "adamBeta[12]|adamEps|adamGradientScaling",
    None: "learningRate|weightDecay|maxWeightNorm|adaptive(?:Alpha|Eps|GradientScaling|Momentum)",
}
_SETTING = re.compile(rf"({'|'.join(_STEMS.values())})___(?:default___|specific___(.*))", re.S)
# Each is followed by the name of a weight.
_PREFIXES = {
    "Accl___": Role("state", "momentum", optimizer="sgd"),
    "Accl1___": Role("state", UNKNOWN),
    "Accl2___": Role("state", UNKNOWN),
    "Accl3___": Role("state", UNKNOWN),
    "AcclIntoReduce___": Role("state", UNKNOWN),
    "AcclIntoUpdate___": Role("state", UNKNOWN),
    "AcclOutOfAcclUpdate___": Role("state", UNKNOWN),
    "Step___": Role("state", "step"),
    "Accum___": Role("accumulator", "gradient"),
    "Counter___": Role("accumulator", "counter"),
    "Moment_1_": Role("state", "first_moment"),
    "Moment_2_": Role("state", "second_moment"),
    "Update_Count_": Role("state", "step", optimizer="adam"),
}
_PREFIX = re.compile("|".join(_PREFIXES))


def roles_by_name(names: Iterable[str]) -> dict[str, Role]:
    """The conventions of PopART and of ONNX Runtime's training."""
    roles = {name: role for name in names if (role := _role_of(name))}
    is_sgd = {role.optimizer for role in roles.values()} - {None} == {"sgd"}
    for name, role in roles.items():
        # PopART numbers its slots, and what they hold depends on the optimizer.
        if name.startswith(("Accl1___", "Accl2___")):
            first = name.startswith("Accl1___")
            if f"Step___{role.parameter}" in roles:
                kind = "first_moment" if first else "second_moment"
                roles[name] = role._replace(kind=kind, optimizer="adam")
            elif first and is_sgd:
                roles[name] = role._replace(kind="momentum")
    return roles


def _role_of(name: str) -> Role | None:
    if prefix := _PREFIX.match(name):
        return _PREFIXES[prefix[0]]._replace(parameter=name[prefix.end() :] or None)
    if setting := _SETTING.match(name):
        stem, parameter = setting.groups()
        optimizer = next(key for key, stems in _STEMS.items() if re.fullmatch(stems, stem))
        word = re.sub(r"^(adam|adaptive|sgd)|(?<!Beta)\d$", "", stem)
        return Role("hyperparameter", setting_kind(word), parameter or None, optimizer)
    if name.startswith(("lossScaling_", "AutomaticLossScaleProxy___")):
        return Role("hyperparameter", "loss_scale")
    return Role("state", "loss_scale_update") if name == "lossScaleUpdateFactor" else None


def optimizer_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in walk.nested(nodes) if (node.domain, node.op_type) in OPTIMIZER_OPS]


def roles_by_position(node: onnx.NodeProto) -> Iterator[tuple[str, Role]]:
    op = OPTIMIZER_OPS[node.domain, node.op_type]
    rest, width = node.input[len(op.leading) :], len(op.repeated)
    if op.order == "by_kind":
        count = len(rest) // width
        groups = [rest[index::count] for index in range(count)] if len(rest) % width == 0 else []
    else:
        starts = range(0, len(rest), width)
        groups = [rest[start : start + width] for start in starts]
        groups = groups[:1] if op.order == "single" else groups
    for name, kind in zip(node.input, op.leading, strict=False):
        if name and kind:
            yield name, Role("state" if kind == "step" else "hyperparameter", kind)
    for group in groups:
        for name, kind in zip(group, op.repeated, strict=False):
            if name and kind:
                yield name, Role("other" if kind in _PLAIN else "state", kind, group[0])


def update_outputs(graph: onnx.GraphProto) -> list[str]:
    """The outputs that only training wants, provided that others are left to serve."""
    given = walk.given_names(graph)
    # Ordinary tensors may be named as ONNX Runtime's are, so those count only beside their weight.
    sources = {
        name
        for name, role in roles_by_name(given).items()
        if role.group != "hyperparameter" and ("___" in name or (role.parameter or name) in given)
    }
    if not sources and not optimizer_nodes(graph.node):
        return []
    for node in graph.node:
        if optimizer_nodes([node]) or _is_gradient(node):
            sources.update(node.output)
    derived = walk.derived_from(graph.node, sources)
    updates = [value.name for value in graph.output if value.name in derived]
    return updates if len(updates) < len(graph.output) else []


def _is_gradient(node: onnx.NodeProto) -> bool:
    return node.domain in (_ONNX, _ORT) and "Grad" in node.op_type
