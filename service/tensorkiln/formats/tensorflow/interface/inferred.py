"""Finds the inputs and outputs of a graph that has no signature."""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import TensorInfo
from tensorflow.python.framework import op_def_registry

from tensorkiln.documents import Options
from tensorkiln.errors import InvalidModel
from tensorkiln.formats.tensorflow import walk

_NOT_RESULTS = ("Placeholder", "Const", "Switch", "Summary")


def infer_ends(graph: Any, options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Placeholders become inputs later, once it is known which of them the outputs need."""
    named = walk.by_name(graph.node)
    inputs = {
        spec.name: TensorInfo(
            name=walk.tensor_name(spec.name), dtype=tf.as_dtype(spec.dtype).as_datatype_enum
        )
        for spec in options.stated_inputs()
        if walk.producer(spec.name) in named
    }
    names = [] if options.output else [name for node in _results(graph) for name in _outputs(node)]
    if not names and not options.output:
        raise InvalidModel("no node of the graph looks like a result; choose some with output=")
    return inputs, {name: TensorInfo(name=walk.tensor_name(name)) for name in names}


def _results(graph: Any) -> list[Any]:
    """The nodes that nothing reads, less the loose ends that TensorFlow itself leaves."""
    named = walk.by_name(graph.node)
    consumed = {walk.producer(reference) for node in graph.node for reference in node.input}
    ends = [node for node in graph.node if node.name not in consumed and _outputs(node)]
    fed = walk.fed(graph.node, lambda node: node.input)

    def is_loose(node: Any) -> bool:
        sources = {named[walk.producer(reference)].op for reference in node.input}
        is_pivot = node.op == "Identity" and sources == {"Switch"}
        return is_pivot or node.op.endswith(_NOT_RESULTS)

    # Each of these only chooses among what is left, so a graph of one Const still has an output.
    for is_result in (lambda n: not is_loose(n), lambda n: n.name in fed, lambda n: n.op != "Exit"):
        ends = list(filter(is_result, ends)) or ends
    return ends


def _outputs(node: Any) -> list[str]:
    definition = op_def_registry.get(node.op)
    count = 0 if definition else 1
    for output in definition.output_arg if definition else ():
        if output.number_attr in node.attr:
            count += min(node.attr[output.number_attr].i, 1 << 16)
        elif output.type_list_attr in node.attr:
            count += len(node.attr[output.type_list_attr].list.type)
        else:
            count += 1
    # The other outputs of a batch norm serve its gradient.
    count = 1 if node.op.startswith("FusedBatchNorm") else count
    return [f"{node.name}:{index}" if index else node.name for index in range(count)]
