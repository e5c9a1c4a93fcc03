"""Reads the optimizer state of an ONNX upload, before anything is dropped from it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import onnx

from tensorkiln.errors import CompileError, UnsupportedOp, listing
from tensorkiln.formats.onnx import interface, training, walk, weights
from tensorkiln.formats.onnx.training import Role
from tensorkiln.formats.original import Context, Found
from tensorkiln.tensors import Array
from tensorkiln.training.document import UNKNOWN
from tensorkiln.training.findings import Findings, Setting, Slot
from tensorkiln.training.vocabulary import setting_kind

# Every op calls its decay rates alpha and beta, whatever they are to its optimizer.
_ATTRIBUTES = {
    "sgd": {"alpha": "momentum", "beta": "gradient_scale"},
    **{name: {"alpha": "beta1", "beta": "beta2"} for name in ("adam", "adamw", "lamb")},
}


def read_state(found: Found, context: Context) -> list[Findings]:
    model: onnx.ModelProto = found.parsed
    graphs = [model.graph, *(info.algorithm for info in model.training_info)]
    nodes = [node for graph in graphs for node in training.optimizer_nodes(graph.node)]
    given = [tensor.name for graph in graphs for tensor in graph.initializer]
    given += (value.name for graph in graphs for value in graph.input)
    roles = _bound_roles(model) | training.roles_by_name(given)
    for node in nodes:
        for name, role in training.roles_by_position(node):
            # A name may tell the weight of a step, which an op does not.
            known = roles.get(name, role)
            roles[name] = role._replace(parameter=role.parameter or known.parameter)
    if not roles and not nodes:
        return []

    optimizers = {training.OPTIMIZER_OPS[node.domain, node.op_type].optimizer for node in nodes}
    optimizers = optimizers or {role.optimizer for role in roles.values() if role.optimizer}
    findings = Findings("+".join(sorted(optimizers)) or None)
    _Tensors(found, graphs).describe(roles, findings)
    findings.settings += _attributes(nodes)

    updates = [] if context.options.output else training.update_outputs(model.graph)
    if updates:
        findings.notes.append(
            f"these outputs are results of training, and are not served: {listing(updates)}"
        )
    outputs = {value.name for value in model.graph.output}.difference(updates)
    findings.served = walk.needed_by(model.graph, context.options.output or outputs)
    return [findings]


def _bound_roles(model: onnx.ModelProto) -> dict[str, Role]:
    """What a training step updates is state, unless inference uses it too."""
    keys = [entry.key for info in model.training_info for entry in info.update_binding]
    if not keys:
        return {}
    weights = walk.needed_by(model.graph, (value.name for value in model.graph.output))
    return {key: Role("state", UNKNOWN) for key in keys if key not in weights}


def _attributes(nodes: list[onnx.NodeProto]) -> Iterator[Setting]:
    """ONNX Runtime has a node for each weight. What they all agree on is listed once."""
    values: dict[tuple[str, str], list[tuple[str | None, object]]] = {}
    for node in nodes:
        kinds = _ATTRIBUTES.get(training.OPTIMIZER_OPS[node.domain, node.op_type].optimizer, {})
        own = [name for name, role in training.roles_by_position(node) if role.kind == "weight"]
        for attribute in node.attribute:
            word, value = attribute.name, onnx.helper.get_attribute_value(attribute)
            kind = "weight_decay" if word == "lambda" else kinds.get(word) or setting_kind(word)
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            each = value if isinstance(value, list) else [value] * len(own)
            values.setdefault((f"{node.op_type}.{word}", kind), []).extend(
                zip(own, each, strict=False)
            )
    for (name, kind), pairs in values.items():
        if pairs and all(value == pairs[0][1] for _, value in pairs):
            yield Setting(name, kind, pairs[0][1])
        else:
            yield from (Setting(f"{name}/{weight}", kind, value, weight) for weight, value in pairs)


class _Tensors:
    """The initializers, constants and inputs of some graphs."""

    def __init__(self, found: Found, graphs: list[onnx.GraphProto]) -> None:
        self._found = found
        self._inputs = {value.name: value for graph in graphs for value in graph.input}
        self._stored = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        for node in (node for graph in graphs for node in graph.node):
            if node.op_type == "Constant" and (tensor := _constant_of(node)) is not None:
                self._stored |= dict.fromkeys(node.output, tensor)

    def describe(self, roles: dict[str, Role], findings: Findings) -> None:
        for name, role in roles.items():
            slot = self._slot(name, role)
            if slot is None or role.group == "other":
                continue
            if role.group == "hyperparameter":
                value = None
                try:
                    value = slot.read and slot.read()
                except CompileError as error:
                    findings.notes.append(f"the value of {name!r} cannot be read: {error}")
                findings.settings.append(Setting(name, role.kind, value, role.parameter))
            else:
                (findings.state if role.group == "state" else findings.accumulators).append(slot)

    def _slot(self, name: str, role: Role) -> Slot | None:
        read: Callable[[], Array] | None = None
        if (tensor := self._stored.get(name)) is not None:
            read = partial(weights.values_of, tensor, self._found.name, self._found.upload)
            declared = onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        elif name in self._inputs and not self._inputs[name].type.HasField("sequence_type"):
            declared = self._inputs[name]
        else:
            return None
        with suppress(UnsupportedOp):
            spec = interface.spec_of(declared, "input")
            return Slot(name, role.kind, role.parameter, read, spec.datatype, spec.shape)
        return Slot(name, role.kind, role.parameter, read)


def _constant_of(node: onnx.NodeProto) -> onnx.TensorProto | None:
    for name, type_ in (
        ("value_float", onnx.TensorProto.FLOAT),
        ("value_int", onnx.TensorProto.INT64),
    ):
        if (number := walk.attribute(node, name)) is not None:
            return onnx.helper.make_tensor(node.name, type_, [], [number])
    tensor = walk.attribute(node, "value")
    return tensor if isinstance(tensor, onnx.TensorProto) else None
