"""Reads what a drawing shows from TensorFlow's NodeDef."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tensorkiln.formats.tensorflow.interface import datatype_of, shape_of
from tensorkiln.graph.sketch import SHOWN_VALUES, Type, plain, weight


def type_of(dtype: Any, shape: Any) -> Type:
    return Type(datatype_of(dtype), None if shape is None else shape_of(shape))


def results_of(node: Any) -> dict[str, Type]:
    """By the name that each has within a function: its argument, and its index there."""
    definition = op_def_registry.get(node.op)
    if definition is None:
        return {}
    attributes = {each.name: each.default_value for each in definition.attr} | dict(node.attr)
    shapes = attributes["_output_shapes"].list.shape if "_output_shapes" in attributes else []
    if node.op.startswith("Placeholder") and not shapes:
        shapes = [attributes["shape"].shape]
    padded = itertools.chain(shapes, itertools.repeat(None))
    results = {}
    for argument in definition.output_arg:
        if argument.type_list_attr:
            dtypes = list(attributes[argument.type_list_attr].list.type)
        else:
            count = attributes[argument.number_attr].i if argument.number_attr else 1
            dtypes = [argument.type or attributes[argument.type_attr].type] * min(count, 1 << 16)
        for index, dtype in enumerate(dtypes):
            results[f"{argument.name}:{index}"] = type_of(dtype, next(padded))
    return results


def arguments_of(function: Any) -> dict[str, Type]:
    types = {}
    for index, argument in enumerate(function.signature.input_arg):
        attributes = function.arg_attr[index].attr if index in function.arg_attr else {}
        shapes = attributes["_output_shapes"].list.shape if "_output_shapes" in attributes else []
        types[argument.name] = type_of(argument.type, next(iter(shapes), None))
    return types


def weight_of(node: Any) -> dict[str, Any]:
    # Looking a key up in a protobuf map adds it, and the graph is shared.
    attributes = dict(node.attr)
    if "value" in attributes:
        return _constant(attributes["value"].tensor)
    if "dtype" in attributes and "shape" in attributes:
        return weight(type_of(attributes["dtype"].type, attributes["shape"].shape))
    return weight(Type())


def bodies_of(node: Any) -> Iterator[tuple[str, str]]:
    for key, value in sorted(node.attr.items()):
        if value.HasField("func"):
            yield key, value.func.name
        for index, each in enumerate(value.list.func):
            yield f"{key} {index}", each.name


def attributes_of(node: Any) -> dict[str, Any]:
    """Those that say what the op does: no types, no defaults, no notes of TensorFlow's own."""
    definition = op_def_registry.get(node.op)
    defaults = {each.name: each.default_value for each in definition.attr} if definition else {}
    attributes: dict[str, Any] = {}
    for key, value in sorted(node.attr.items()):
        kind = value.WhichOneof("value")
        if key.startswith("_") or key[:1] == "T" or value == defaults.get(key):
            continue
        if kind in ("s", "i", "f", "b"):
            attributes[key] = plain(getattr(value, kind))
        elif kind == "type":
            attributes[key] = datatype_of(value.type)
        elif kind == "tensor":
            attributes[key] = _constant(value.tensor)
        elif items := [*value.list.s, *value.list.i, *value.list.f, *value.list.b]:
            attributes[key] = plain(items)
    return attributes


def _constant(tensor: Any) -> dict[str, Any]:
    type_, value = type_of(tensor.dtype, tensor.tensor_shape), None
    if 0 <= math.prod(type_.shape or ()) <= SHOWN_VALUES:
        with suppress(TypeError, ValueError):
            value = tf.make_ndarray(tensor).tolist()
    return weight(type_, value)
