"""What the compiler asks about a graph."""

import math
from collections import Counter

import onnx

from tensorkiln.formats.onnx import walk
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
    kind = onnx.TensorProto
    names: dict[int, str] = {kind.FLOAT: "fp32", kind.FLOAT16: "fp16", kind.BFLOAT16: "bf16"}
    names |= {kind.DOUBLE: "fp64", kind.INT8: "int8", kind.UINT8: "int8"}
    counts: Counter[int] = Counter()
    for tensor in walk.all_tensors(model):
        counts[tensor.data_type] += math.prod(tensor.dims)
    counts.update(value.type.tensor_type.elem_type for value in model.graph.output)
    return next((names[type_] for type_, _ in counts.most_common() if type_ in names), "fp32")
