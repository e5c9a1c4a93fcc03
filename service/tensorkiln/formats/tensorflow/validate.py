"""Finds what is wrong with a graph, where TensorFlow or tf2onnx would hide it or let it pass."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import InvalidModel, UnsupportedOp, listing
from tensorkiln.formats.original import Found
from tensorkiln.formats.size import Bodies, refuse_oversized
from tensorkiln.formats.tensorflow import read
from tensorkiln.formats.tensorflow.walk import all_nodes, callees, describe, functions_of, producer
from tensorkiln.graph import checks

_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "bool": "bool_val",
    "string": "string_val",
    **dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), "int_val"),
    "int64": "int64_val",
}


def check_size(found: Found, limits: UploadLimits) -> None:
    """Keras and Lite models are held by the limits on time and memory instead."""
    if found.format not in ("graphdef", "savedmodel"):
        return
    graph = read.graph_def(found)
    functions = functions_of(graph)

    def bodies_of(node: Any) -> Bodies:
        return ((name, functions[name].node_def) for name in callees(node, functions))

    refuse_oversized(graph.node, bodies_of, limits)


def check_structure(graph: Any) -> None:
    _check_body(graph.node, (), r"\^[^:]+|[^:^]+(:\d{1,9})?")
    for function in graph.library.function:
        arguments = {argument.name for argument in function.signature.input_arg}
        _check_body(function.node_def, arguments, r"\^[^:]+|[^:^]+(:\w+){0,2}")


def check_ops(graph: Any) -> None:
    ops = {node.op for node in all_nodes(graph)} - functions_of(graph).keys()
    if unknown := sorted(op for op in ops if op_def_registry.get(op) is None):
        raise UnsupportedOp(
            f"TensorFlow {tf.__version__} has no op {listing(unknown)}; export the model without "
            "ops from add-on libraries",
            [node.name for node in graph.node if node.op in unknown],
        )


def _check_body(nodes: Sequence[Any], arguments: Collection[str], reference_form: str) -> None:
    # A while loop of TensorFlow 1 hands each round's results back to its Merge nodes.
    returns = {node.name for node in nodes if node.op in ("NextIteration", "RefNextIteration")}
    steps = []
    for node in nodes:
        for reference in node.input:
            if not re.fullmatch(reference_form, reference):
                raise InvalidModel(
                    f"{describe(node)} reads {reference!r}, which is not NODE or NODE:INDEX with "
                    "an index from 0",
                    [node.name],
                )
        if node.op == "Const" and (fault := _fault_of_constant(node)):
            raise InvalidModel(f"{describe(node)} is malformed: {fault}", [node.name])
        sources = [producer(reference) for reference in node.input]
        if node.op in ("Merge", "RefMerge"):
            sources = [source for source in sources if source not in returns]
        steps.append(checks.Node(node.name, node.op, sources, [node.name]))
    checks.execution_order(steps, arguments)


def _fault_of_constant(node: Any) -> str | None:
    if "value" not in node.attr or not node.attr["value"].HasField("tensor"):
        return "it has no value"
    tensor = node.attr["value"].tensor
    if not tensor.dtype or "dtype" not in node.attr or node.attr["dtype"].type != tensor.dtype:
        return "its dtype is missing, or is not that of its value"
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if tensor.tensor_shape.unknown_rank or any(size < 0 for size in shape):
        return "its shape is not fully known"
    try:
        dtype = tf.as_dtype(tensor.dtype)
    except TypeError:
        return f"{tensor.dtype} is no dtype"
    count = math.prod(shape)
    if size := len(tensor.tensor_content):
        fits = not (dtype.is_numeric or dtype.is_bool) or size == count * dtype.size
        return None if fits else f"it has {size} bytes for a {dtype.name} tensor of shape {shape}"
    # Fewer values are fine, as the last one repeats. TensorFlow drops any others without a word.
    for field, values in tensor.ListFields():
        if field.name.endswith("_val"):
            if field.name != _VALUE_FIELDS.get(dtype.name, field.name):
                return f"it has {field.name} for a {dtype.name} tensor"
            if len(values) > count * (2 if dtype.is_complex else 1):
                return f"it has {len(values)} values for the shape {shape}"
    return None
