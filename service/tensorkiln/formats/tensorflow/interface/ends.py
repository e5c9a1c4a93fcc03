"""Moves the ends of a graph to where its signature, `input=` and `output=` put them."""

import re
from typing import Any

import tensorflow as tf

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.stated import narrow, no_such_output
from tensorkiln.formats.tensorflow import walk
from tensorkiln.formats.tensorflow.interface import datatype_of, shape_of, spec_of
from tensorkiln.tensors import FREE, TensorSpec


def choose_outputs(graph: Any, outputs: dict[str, Any], names: list[str]) -> dict[str, str]:
    """The tensor for each of `names`, or else for each of the signature's `outputs`."""
    own = {name: info.name for name, info in outputs.items()}
    inner = walk.by_name(graph.node)
    for name in names:
        is_inner = re.fullmatch(r"[^:^]+(:\d{1,9})?", name) and walk.producer(name) in inner
        if name not in own and not is_inner:
            raise no_such_output(name, own, inner)
    if not (names or own):
        raise InvalidModel("the signature has no outputs; choose some with output=")
    return {name: walk.tensor_name(own.get(name, name)) for name in names or own}


def placeholders_for(graph: Any, inputs: dict[str, Any], outputs: dict[str, str]) -> dict[str, Any]:
    """Those of the inputs by their names, and any others that the outputs need by their own."""
    named = {name: _feed(graph, info, outputs) for name, info in inputs.items()}
    taken = {node.name for node in named.values()}
    needed = walk.needed_by(outputs.values(), graph.node)
    return named | walk.by_name(n for n in needed if n.op == "Placeholder" and n.name not in taken)


def declare_inputs(
    graph: Any, placeholders: dict[str, Any], stated: list[TensorSpec]
) -> tuple[TensorSpec, ...]:
    """Narrow the placeholders to what `input=` says."""
    specs = narrow([_input_spec(name, node, graph) for name, node in placeholders.items()], stated)
    for spec in specs:
        shape = tf.TensorShape(spec.shape and [None if n == FREE else n for n in spec.shape])
        placeholders[spec.name].attr["shape"].shape.CopyFrom(shape.as_proto())
        placeholders[spec.name].attr.pop("_output_shapes", None)
    return specs


def output_spec(name: str, tensor: Any) -> TensorSpec:
    return spec_of(name, datatype_of(tensor.dtype), shape_of(tensor.shape.as_proto()))


def _feed(graph: Any, info: Any, outputs: dict[str, str]) -> Any:
    """The placeholder for an input. One is put in where the input lies within the graph."""
    tensor = walk.tensor_name(info.name)
    named = walk.by_name(graph.node)
    if (node := named.get(walk.producer(tensor))) is None:
        raise InvalidModel(f"the signature takes {info.name!r}, which is no tensor of the graph")
    if node.op == "Placeholder":
        return node
    placeholder = graph.node.add(name=tensor.replace(":", "/fed_"), op="Placeholder")
    placeholder.attr["dtype"].type = info.dtype
    if info.HasField("tensor_shape"):
        placeholder.attr["shape"].shape.CopyFrom(info.tensor_shape)
    for each in graph.node:
        each.input[:] = [
            placeholder.name if walk.tensor_name(source) == tensor else source
            for source in each.input
        ]
    outputs |= {name: f"{placeholder.name}:0" for name, own in outputs.items() if own == tensor}
    return placeholder


def _input_spec(name: str, node: Any, graph: Any) -> TensorSpec:
    try:
        dtype = tf.as_dtype(node.attr["dtype"].type)
        shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    except (TypeError, ValueError):
        raise InvalidModel(
            f"{walk.describe(node)} has no valid dtype or shape", [node.name]
        ) from None
    # Until version 22 of the format, a scalar's shape also stood for an unknown one.
    is_unknown = shape.rank is None or (shape.rank == 0 and graph.versions.producer < 22)
    return spec_of(name, datatype_of(dtype), None if is_unknown else shape_of(shape.as_proto()))
