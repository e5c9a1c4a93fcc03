"""What a graph gives away about the inputs that it expects."""

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.formats.original import Hints

_PASSES_INDEXES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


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
