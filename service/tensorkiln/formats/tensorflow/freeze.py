"""A loaded model as tf2onnx needs it: one flat graph with constants for variables."""

from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from tensorkiln.formats.tensorflow import nodes
from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.tensors import Array

_TABLES = ("HashTableV2", "MutableHashTableV2")


def freeze(engine: SessionEngine) -> Any:
    session = engine.session
    outputs = [tensor.op.name for tensor in engine.fetches.values()]
    graph = _inline(nodes.pruned(session.graph.as_graph_def(add_shapes=True), outputs), engine)
    with session.graph.as_default():
        for node in graph.node:
            if node.op in _TABLES:
                node.attr["shared_name"].s = node.name.encode()
            elif node.op == "PlaceholderWithDefault":
                node.op = "Identity"
                node.attr["T"].type = node.attr.pop("dtype").type
                del node.attr["shape"]
            elif node.op == "VarHandleOp":
                # TensorFlow's freezing reads a variable through the node of this name.
                tf.raw_ops.ReadVariableOp(
                    resource=session.graph.get_tensor_by_name(f"{node.name}:0"),
                    dtype=node.attr["dtype"].type,
                    name=f"{node.name}/Read/ReadVariableOp",
                )
    return tf.compat.v1.graph_util.convert_variables_to_constants(session, graph, outputs)


def tables_of(engine: SessionEngine) -> dict[bytes, tuple[Array, Array]]:
    """The keys and values of each lookup table, by the `shared_name` that `freeze` gives it."""
    graph = engine.session.graph
    with graph.as_default():
        exports = {
            table.name.encode(): tuple(
                tf.raw_ops.LookupTableExportV2(
                    table_handle=table.outputs[0],
                    Tkeys=table.get_attr("key_dtype"),
                    Tvalues=table.get_attr("value_dtype"),
                )
            )
            for table in graph.get_operations()
            if table.type in _TABLES
        }
    tables = {}
    for name, export in exports.items():
        # A table that was never filled cannot be exported.
        with suppress(tf.errors.OpError):
            tables[name] = engine.session.run(export)
    return tables


def _inline(graph: Any, engine: SessionEngine) -> Any:
    for node in nodes.all_nodes(graph):
        # If and While are to stay whole, as ONNX has them.
        node.attr.pop("_lower_using_switch_merge", None)
        node.attr.pop("_XlaMustCompile", None)
    for function in graph.library.function:
        # These ask for a function to be kept, so that it can be swapped for a faster one.
        for name in ("api_implements", "_noinline", "_XlaMustCompile"):
            function.attr.pop(name, None)
    meta = MetaGraphDef(graph_def=graph)
    ends = (*engine.feeds.values(), *engine.fetches.values())
    # The optimizer keeps what this collection names.
    meta.collection_def["train_op"].node_list.value[:] = [tensor.name for tensor in ends]
    rewrites = {
        "optimizers": ["function"],
        "function_optimization": "AGGRESSIVE",
        "min_graph_nodes": -1,
    }
    return OptimizeGraph(ConfigProto(graph_options={"rewrite_options": rewrites}), meta)
