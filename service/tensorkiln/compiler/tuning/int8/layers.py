"""The nodes that are worth quantizing: those that multiply by a large weight."""

from dataclasses import dataclass

import numpy as np
import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.tensors import Array

_FEWEST_WEIGHTS = 256


@dataclass(frozen=True, eq=False)
class Layer:
    node: onnx.NodeProto
    weight: Array
    """As [outputs, inputs, kernel], however the node lays it out."""
    shape: tuple[int, ...]
    transposed: bool
    """The node's own weight is [inputs, outputs]."""
    bias: Array | None

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def is_grouped(self) -> bool:
        return bool(walk.attribute(self.node, "group", 1) > 1)

    def as_given(self, weight: Array) -> Array:
        return (
            np.ascontiguousarray(weight[..., 0].T)
            if self.transposed
            else weight.reshape(self.shape)
        )


def layers_of(graph: onnx.GraphProto) -> list[Layer]:
    given = {value.name for value in graph.input}
    weights = {
        weight.name: weight
        for weight in graph.initializer
        if weight.data_type == onnx.TensorProto.FLOAT and weight.name not in given
    }
    layers = []
    for node in graph.node:
        if not _is_plain_product(node) or node.input[0] in weights or node.input[1] not in weights:
            continue
        weight = onnx.numpy_helper.to_array(weights[node.input[1]])
        fits = node.op_type == "Conv" or weight.ndim == 2
        if not fits or weight.size < _FEWEST_WEIGHTS or not np.isfinite(weight).all():
            continue
        transposed = node.op_type != "Conv" and not walk.attribute(node, "transB", 0)
        matrix = weight.T if transposed else weight
        own_bias = weights.get(node.input[2]) if len(node.input) > 2 else None
        bias = onnx.numpy_helper.to_array(own_bias) if own_bias else None
        layers.append(
            Layer(node, matrix.reshape(*matrix.shape[:2], -1), weight.shape, transposed, bias)
        )
    return layers


def _is_plain_product(node: onnx.NodeProto) -> bool:
    settings = [walk.attribute(node, *each) for each in (("transA", 0), ("alpha", 1), ("beta", 1))]
    is_product = node.op_type in ("Conv", "Gemm", "MatMul") and not walk.domain_of(node)
    return is_product and settings == [0, 1, 1]
