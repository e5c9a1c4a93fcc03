"""Flattens the function calls of which a graph of TensorFlow 2 is made."""

from typing import Any

from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from tensorkiln.formats.tensorflow import walk


def inlined(graph: Any, ends: list[str]) -> Any:
    """What `ends` need, with each call replaced by its function's nodes, as CALL/NODE."""
    graph = walk.pruned(graph, ends)
    for node in walk.all_nodes(graph):
        # If and While are to stay whole, as ONNX has them.
        node.attr.pop("_lower_using_switch_merge", None)
        node.attr.pop("_XlaMustCompile", None)
    for function in graph.library.function:
        # These ask for a function to be kept, so that it can be swapped for a faster one.
        for name in ("api_implements", "_noinline", "_XlaMustCompile"):
            function.attr.pop(name, None)
    meta = MetaGraphDef(graph_def=graph)
    # The optimizer keeps what this collection names.
    meta.collection_def["train_op"].node_list.value[:] = ends
    rewrites = {
        "optimizers": ["function"],
        "function_optimization": "AGGRESSIVE",
        "min_graph_nodes": -1,
    }
    return OptimizeGraph(ConfigProto(graph_options={"rewrite_options": rewrites}), meta)
