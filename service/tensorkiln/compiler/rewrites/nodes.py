"""Builds the nodes that a rewrite adds."""

import itertools
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike


class Nodes:
    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self._graph = graph
        self._names = (f"{prefix}/{number}" for number in itertools.count())
        self._made: list[onnx.NodeProto] = []

    def name(self) -> str:
        return next(self._names)

    def keep(self, node: onnx.NodeProto) -> None:
        self._made.append(node)

    def op(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = output or self.name()
        self.keep(onnx.helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: ArrayLike) -> str:
        tensor = onnx.numpy_helper.from_array(np.asarray(value), self.name())
        self._graph.initializer.append(tensor)
        return tensor.name

    def take(self) -> list[onnx.NodeProto]:
        made, self._made = self._made, []
        return made
