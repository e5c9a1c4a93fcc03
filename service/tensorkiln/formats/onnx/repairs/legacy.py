"""Opsets before 7, which had rules of their own for broadcasting."""

import copy

import onnx
import onnx.version_converter

from tensorkiln.formats.onnx import walk

_ANY_SIZE = 3


def upgrade_to_opset_7(model: onnx.ModelProto) -> None:
    declared = [copy.copy(value) for value in (*model.graph.input, *model.graph.output)]
    inputs = len(model.graph.input)
    # The converter checks broadcasts against fixed sizes, though it writes none into the graph.
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_value = _ANY_SIZE
    walk.forget_shapes(model.graph.output)
    _align_to_the_right(model)
    model.CopyFrom(onnx.version_converter.convert_version(model, 7))
    walk.keep_only(model.graph.input, declared[:inputs])
    walk.keep_only(model.graph.output, declared[inputs:])
    model.graph.ClearField("value_info")
    for node in model.graph.node:
        for attribute in node.attribute:
            # The converter misses that this mode was renamed.
            if node.op_type == "Upsample" and attribute.s == b"bilinear":
                attribute.s = b"linear"


def _align_to_the_right(model: onnx.ModelProto) -> None:
    """An operand could start at any axis, and PRelu's started at the channels.

    The converter refuses the first, and silently moves the second to the last axis.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    typed = ((v.name, v.type.tensor_type) for v in (*graph.input, *graph.value_info, *graph.output))
    ranks = {name: len(tensor.shape.dim) for name, tensor in typed if tensor.HasField("shape")}
    ranks |= {weight.name: len(weight.dims) for weight in graph.initializer}
    nodes = []
    for node in model.graph.node:
        axis = walk.attribute(node, "axis") if walk.attribute(node, "broadcast") else None
        if axis is not None or node.op_type == "PRelu":
            if not ranks.keys() >= set(node.input):
                raise ValueError(f"the ranks at node {walk.describe(node)} are unknown")
            whole, own = (ranks[name] for name in node.input)
            first = (1 if own == 1 else whole) if axis is None else axis % max(whole, 1)
            if own and (axes := list(range(own, whole - first))):
                aligned = f"{node.input[1]}/{node.name}"
                nodes.append(
                    onnx.helper.make_node("Unsqueeze", node.input[1:], [aligned], axes=axes)
                )
                node.input[1] = aligned
            walk.keep_only(node.attribute, (a for a in node.attribute if a.name != "axis"))
        nodes.append(node)
    walk.keep_only(model.graph.node, nodes)
