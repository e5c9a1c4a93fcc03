"""Ways through an ONNX model that miss none of its corners."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import onnx
from google.protobuf.message import Message

from tensorkiln.formats.reach import reachable


def domain_of(entry: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


@cache
def schema_of(op: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


def describe(node: onnx.NodeProto) -> str:
    return f"{node.name!r} ({node.op_type})"


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    values = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(values, default)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for each in node.attribute:
        if each.HasField("g"):
            yield each.g
        yield from each.graphs


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of control-flow bodies and functions too."""
    yield from nested(model.graph.node)
    for function in model.functions:
        yield from nested(function.node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(body for node in all_nodes(model) for body in subgraphs(node))]


def all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """By reflection, so that a place that a later ONNX adds is not overlooked."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                if isinstance(child, onnx.TensorProto):
                    yield child
                elif not isinstance(child, onnx.ValueInfoProto):
                    yield from all_tensors(child)


def weight_names(graph: onnx.GraphProto) -> set[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    return {tensor.name for tensor in (*graph.initializer, *sparse)}


def constants_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The tensors of Constant nodes, and the weights that no request can replace."""
    inputs = {value.name for value in model.graph.input}
    constants = {each.name: each for each in model.graph.initializer if each.name not in inputs}
    for node in all_nodes(model):
        if node.op_type == "Constant" and (tensor := attribute(node, "value")):
            constants[node.output[0]] = tensor
    return constants


def given_names(graph: onnx.GraphProto) -> set[str]:
    return weight_names(graph) | {value.name for value in graph.input}


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and whatever its bodies take from the graph around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = given_names(graph).union(*(inner.output for inner in graph.node))
        used = [name for inner in graph.node for name in reads(inner)]
        names += [
            name for name in (*used, *(out.name for out in graph.output)) if name not in local
        ]
    return names


def needed_by(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """These tensors, and all that they are computed from."""
    sources = {name: reads(node) for node in graph.node for name in node.output}
    return reachable(outputs, lambda name: sources.get(name, ()))


def derived_from(nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """These tensors, and all that `nodes` compute from them."""
    results: dict[str, list[str]] = {}
    for node in nodes:
        for name in reads(node):
            results.setdefault(name, []).extend(node.output)
    return reachable(sources, lambda name: results.get(name, ()))


def forget_shapes(values: Iterable[onnx.ValueInfoProto]) -> None:
    for value in values:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def keep_only(field: Any, items: Iterable[Message]) -> None:
    """Replace a repeated field's content, also by a choice from that same content."""
    chosen = list(items)
    del field[:]
    field.extend(chosen)
