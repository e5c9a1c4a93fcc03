"""What the compiler asks about a graph."""

import math

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.interface import datatype_of
from tensorkiln.formats.precision import commonest_precision
from tensorkiln.tensors import FLOATS, FREE, Signature


def is_recurrent(model: onnx.ModelProto) -> bool:
    """Those in a branch do not count: the branch may be there to keep empty inputs from them."""
    return any(node.op_type in ("GRU", "LSTM", "RNN") for node in model.graph.node)


def takes_any_values(model: onnx.ModelProto, signature: Signature) -> bool:
    """Floats of fixed shapes, none of which becomes an index or a category."""
    choosy = ("Cast", "CastLike", "ArgMax", "ArgMin", "TopK", "OneHot")
    return all(
        spec.datatype in FLOATS and spec.shape is not None and FREE not in spec.shape
        for spec in signature.required
    ) and not any(walk.domain_of(n) or n.op_type in choosy for n in model.graph.node)


def precision_of(model: onnx.ModelProto) -> str:
    """The type that most of the model's own numbers have."""
    amounts = [(tensor.data_type, math.prod(tensor.dims)) for tensor in walk.all_tensors(model)]
    amounts += ((value.type.tensor_type.elem_type, 1) for value in model.graph.output)
    return commonest_precision((datatype_of(element), count) for element, count in amounts)
