"""Replaces single nodes by several, wherever in a model they are."""

from collections.abc import Callable
from typing import Any

import onnx

from tensorkiln.formats.onnx import walk


class Splice:
    """Collects the nodes that are to stand in for one."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.node = node
        self.nodes: list[onnx.NodeProto] = []

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.node.name}/exact/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def same(self, x: str, op: str | None = None, **changed: Any) -> str:
        """The node's own op, or `op`, with the node's settings but on another tensor."""
        own = {each.name: onnx.helper.get_attribute_value(each) for each in self.node.attribute}
        return self.op(op or self.node.op_type, x, *self.node.input[1:], **(own | changed))

    def integer(self, number: int) -> str:
        value = onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [number])
        return self.op("Constant", value=value)


def replace_nodes(model: onnx.ModelProto, spell_out: Callable[[Splice], str | None]) -> None:
    """`spell_out` returns the tensor that takes the place of a node's result, if any does."""
    # Bodies first, since changing a graph copies those in it.
    for graph in reversed(walk.all_graphs(model)):
        nodes = []
        for node in graph.node:
            splice = Splice(node)
            if walk.domain_of(node) or (result := spell_out(splice)) is None:
                nodes.append(node)
            else:
                last = onnx.helper.make_node("Identity", [result], node.output, node.name)
                nodes += [*splice.nodes, last]
        if len(nodes) != len(graph.node):
            walk.keep_only(graph.node, nodes)


def inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    graphs = walk.all_graphs(onnx.shape_inference.infer_shapes(model))
    values = (value for each in graphs for value in (*each.input, *each.value_info, *each.output))
    return {value.name: value.type.tensor_type for value in values}
