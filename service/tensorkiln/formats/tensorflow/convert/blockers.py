"""What tf2onnx drops or changes without a word, for values that trials may never try."""

from typing import Any

from tensorkiln.errors import listing
from tensorkiln.formats.tensorflow import walk

# Their counterparts change the case of other letters, and read "1,5" as 1.
_UNFAITHFUL = {"StringLower", "StringUpper", "StringToNumber"}
_READS_SHAPES = ("Shape", "ShapeN", "Size", "Rank")


def blocker_of(graph: Any) -> str | None:
    """`graph` has its function calls inlined."""
    functions = walk.functions_of(graph)
    carriers = [node for node in graph.node if node.op not in _READS_SHAPES]
    from_values = walk.fed(carriers, walk.operands)
    for node in graph.node:
        branches = walk.callees(node, functions) if node.op == "If" else ()
        inner = (each for name in branches for each in functions[name].node_def)
        asserts = any(each.op == "Assert" for each in (node, *inner))
        if asserts and walk.producer(node.input[0]) in from_values:
            return f"{walk.describe(node)} rejects some values, where an ONNX engine would answer"
    if unfaithful := sorted(_UNFAITHFUL.intersection(node.op for node in walk.all_nodes(graph))):
        return f"ONNX has no exact counterpart of the op {listing(unfaithful)}"
    return None
