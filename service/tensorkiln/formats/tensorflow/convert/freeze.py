"""A loaded model as tf2onnx needs it: one flat graph with constants for variables."""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.formats.original import Unconvertible
from tensorkiln.formats.tensorflow.convert.blockers import blocker_of
from tensorkiln.formats.tensorflow.inline import inlined
from tensorkiln.formats.tensorflow.tables import TABLES
from tensorkiln.runtimes.tensorflow.session import SessionEngine
from tensorkiln.tensors import Array


def freeze(engine: SessionEngine) -> Any:
    session = engine.session
    outputs = [tensor.op.name for tensor in engine.fetches.values()]
    graph = inlined(session.graph.as_graph_def(add_shapes=True), outputs)
    if blocker := blocker_of(graph):
        raise Unconvertible(blocker)
    for node in graph.node:
        if node.op in TABLES:
            node.attr["shared_name"].s = node.name.encode()
        elif node.op == "PlaceholderWithDefault":
            node.op = "Identity"
            node.attr["T"].type = node.attr.pop("dtype").type
            del node.attr["shape"]
    return tf.compat.v1.graph_util.convert_variables_to_constants(_Reader(session), graph, outputs)


class _Reader:
    """Stands in for the session where TensorFlow's freezing asks it for the variables' values.

    That asks through nodes which were pruned, and fails on the `bytes` of a lone string.
    """

    def __init__(self, session: Any) -> None:
        self._session = session

    def run(self, names: list[str]) -> list[Array]:
        with self._session.graph.as_default():
            values = self._session.run([self._read(name) for name in names])
        return [np.asarray(each, object if isinstance(each, bytes) else None) for each in values]

    def _read(self, name: str) -> Any:
        graph = self._session.graph
        variable = graph.get_operation_by_name(re.sub("(/Read/ReadVariableOp)?:0$", "", name))
        [tensor] = variable.outputs
        if variable.type != "VarHandleOp":
            return tensor
        return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=variable.get_attr("dtype"))
