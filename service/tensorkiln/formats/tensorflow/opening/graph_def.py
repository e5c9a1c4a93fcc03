"""A bare GraphDef, which says nothing of its inputs and outputs."""

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.tensorflow import effects, read, validate
from tensorkiln.formats.tensorflow.interface.inferred import infer_ends
from tensorkiln.formats.tensorflow.opening.servable import Servable, open_servable


def open_graph_def(found: Found, context: Context) -> Original:
    graph = read.graph_def(found)
    validate.check_structure(graph)
    # With no outputs named, the whole graph is what the user means to run.
    if not context.options.output and not any("Variable" in node.op for node in graph.node):
        effects.refuse_unsafe(graph)
    folder = context.folder / "frozen"
    folder.mkdir()
    inputs, outputs = infer_ends(graph, context.options)
    return open_servable(Servable(MetaGraphDef(graph_def=graph), folder, inputs, outputs), context)
