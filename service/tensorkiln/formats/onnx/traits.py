"""What a graph tells about itself, and about how to try it."""

import math
from collections import Counter

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.formats.original import Hints
from tensorkiln.tensors import FLOATS, FREE, Signature

_PASSES_INDEXES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform", "Sampling"}


def hints_of(model: onnx.ModelProto) -> Hints:
    graph = model.graph
    # A free size that is fixed in truth usually meets a weight of that size early on.
    sizes = (size for weight in graph.initializer[:4] for size in weight.dims)
    return Hints(
        table_sizes=_table_sizes(graph),
        dim_names={
            value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim]
            for value in graph.input
        },
        likely_sizes=list(dict.fromkeys(sizes)),
    )


def random_node(model: onnx.ModelProto) -> onnx.NodeProto | None:
    nodes = list(walk.all_nodes(model))
    constants = {weight.name: weight for weight in model.graph.initializer}
    constants |= {n.output[0]: walk.attribute(n, "value") for n in nodes if n.op_type == "Constant"}
    for value in model.graph.input:
        constants.pop(value.name, None)
    for node in nodes:
        if node.op_type.removesuffix("Like") in _RANDOM_OPS:
            return node
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2])
            if training is None or onnx.numpy_helper.to_array(training).any():
                return node
    return None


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


def _table_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """For each input that indexes a weight, as token ids do, the number of entries."""
    weights = {weight.name: weight.dims for weight in graph.initializer}
    origins = {value.name: value.name for value in graph.input}
    sizes: dict[str, int] = {}
    for node in graph.node:
        if node.op_type in _PASSES_INDEXES and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in weights and node.input[1] in origins:
            name = origins[node.input[1]]
            size = max(1, weights[node.input[0]][walk.attribute(node, "axis", 0)])
            sizes[name] = min(size, sizes.get(name, size))
    return sizes
