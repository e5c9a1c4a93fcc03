"""Spells out the INT64 ops that ONNX Runtime's CPU kernels get wrong for large values.

Its Max of 3000000000 and 0 is 0, and its sums pass through doubles. Timestamps and hashed ids are
that large, and verification cannot notice, since its reference runs the same kernels.
"""

from collections.abc import Iterator
from typing import Any

import onnx

from tensorkiln.formats.onnx import walk

_OPS = {"Max", "Min", "Clip", "Sign", "ReduceMax", "ReduceMin", "ReduceSum"}
_HALF = 2**31
# From here on, every op that is used below takes the types that it is given.
_OLDEST_OPSET = 11


def mend_wide_integers(model: onnx.ModelProto) -> None:
    if walk.opsets_of(model).get("", 0) < _OLDEST_OPSET:
        return
    if any(node.op_type in _OPS for node in walk.all_nodes(model)):
        typed = onnx.shape_inference.infer_shapes(model).graph
        bodies = (body for node in walk.nested(typed.node) for body in walk.subgraphs(node))
        wide = {
            value.name
            for graph in (typed, *bodies)
            for value in (*graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type == onnx.TensorProto.INT64
        }
        _mend(model.graph, wide, varying=set())


def _mend(graph: onnx.GraphProto, wide: set[str], varying: set[str]) -> None:
    """Only where a request's values arrive: sizes are small, and sums on them must stay legible."""
    varying = varying | {value.name for value in graph.input}
    nodes = []
    for node in graph.node:
        for body in walk.subgraphs(node):
            _mend(body, wide, varying)
        if node.op_type not in ("Shape", "Size") and varying.intersection(walk.reads(node)):
            varying.update(node.output)
        is_faulty = node.op_type in _OPS and not walk.domain_of(node) and node.output[0] in wide
        nodes += _Rewrite(node).nodes if is_faulty and node.output[0] in varying else [node]
    if len(nodes) != len(graph.node):
        walk.keep_only(graph.node, nodes)


class _Rewrite:
    def __init__(self, node: onnx.NodeProto) -> None:
        self._node = node
        self.nodes: list[onnx.NodeProto] = []
        x, op = node.input[0], node.op_type
        if op == "Sign":
            above, below = (self._op(test, x, self._int(0)) for test in ("Greater", "Less"))
            x = self._op("Sub", self._as_int(above), self._as_int(below))
        elif op.startswith("Reduce"):
            x = self._reduce(x)
        else:
            for test, bound in self._bounds():
                x = self._op("Where", self._op(test, bound, x), bound, x)
        self.nodes.append(onnx.helper.make_node("Identity", [x], node.output, node.name))

    def _bounds(self) -> Iterator[tuple[str, str]]:
        for position, bound in enumerate(self._node.input[1:]):
            is_floor = self._node.op_type == "Max" or (self._node.op_type, position) == ("Clip", 0)
            if bound:
                yield "Greater" if is_floor else "Less", bound

    def _reduce(self, x: str) -> str:
        """In two halves, each of which a double holds exactly."""
        half = self._int(_HALF)
        low = self._op("Mod", x, half)
        high = self._op("Div", self._op("Sub", x, low), half)
        if self._node.op_type == "ReduceSum":
            high, low = self._same(high), self._same(low)
        else:
            highs, lows = self._as_double(high), self._as_double(low)
            is_best = self._op("Equal", high, self._as_int(self._same(highs, keepdims=True)))
            loser = self._as_double(self._int(0 if self._node.op_type == "ReduceMax" else _HALF))
            lows = self._op("Where", is_best, lows, loser)
            high, low = self._as_int(self._same(highs)), self._as_int(self._same(lows))
        return self._op("Add", self._op("Mul", high, half), low)

    def _same(self, x: str, keepdims: bool = False) -> str:
        """The node's own reduction, of another tensor."""
        settings = {
            each.name: walk.attribute(self._node, each.name) for each in self._node.attribute
        }
        settings |= {"keepdims": 1} if keepdims else {}
        return self._op(self._node.op_type, x, *self._node.input[1:], **settings)

    def _int(self, number: int) -> str:
        return self._op(
            "Constant", value=onnx.helper.make_tensor("", onnx.TensorProto.INT64, [], [number])
        )

    def _as_int(self, x: str) -> str:
        return self._op("Cast", x, to=onnx.TensorProto.INT64)

    def _as_double(self, x: str) -> str:
        return self._op("Cast", x, to=onnx.TensorProto.DOUBLE)

    def _op(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._node.name}/exact/{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name
