"""Adds an output for each lookup, which is true where its index is out of range.

ONNX Runtime on a CPU fails on such an index. CUDA and OpenVINO read zeros, or worse, and go on.
"""

from collections.abc import Sequence
from pathlib import Path

import onnx

from tensorkiln.compiler.rewrites.nodes import Nodes
from tensorkiln.formats.onnx import walk
from tensorkiln.runtimes.guards import ALARM

_ALONG_AN_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_BY_COORDINATES = ("GatherND", "ScatterND")
# Older opsets compare only floats.
_COMPARES_INTEGERS = 9


def with_alarms(source: Path) -> Path:
    """Write the model beside its source, so that the two share their weights."""
    model = onnx.load(source, load_external_data=False)
    modern = walk.opsets_of(model).get("", 0) >= _COMPARES_INTEGERS
    element = onnx.TensorProto.INT64 if modern else onnx.TensorProto.FLOAT
    _rewrite(model.graph, "alarm", element, ())
    target = source.with_suffix(".alarms.onnx")
    target.write_bytes(model.SerializeToString())
    return target


def _rewrite(graph: onnx.GraphProto, prefix: str, element: int, outer: Sequence[set[str]]) -> None:
    """`outer` holds, for each graph around a body, the tensors that depend on its inputs."""
    nodes = Nodes(graph, prefix)
    varying = {value.name for value in graph.input}
    scopes = (*outer, varying)

    def varies(name: str) -> bool:
        return any(name in scope for scope in scopes)

    for node in graph.node:
        for body in walk.subgraphs(node):
            _rewrite(body, nodes.name(), element, scopes)
        is_lookup = node.op_type in (*_ALONG_AN_AXIS, *_BY_COORDINATES) and not walk.domain_of(node)
        if is_lookup and varies(node.input[1]):
            alarm = _watch(node, nodes, element)
            if not outer:
                graph.output.add(name=alarm).type.tensor_type.elem_type = onnx.TensorProto.BOOL
            else:
                node.input[1] = _failing_on(alarm, node.input[1], nodes)
        if any(map(varies, walk.reads(node))):
            varying.update(node.output)
        nodes.keep(node)
    walk.keep_only(graph.node, nodes.take())


def _failing_on(alarm: str, indexes: str, nodes: Nodes) -> str:
    """A body cannot add an output. It passes its indexes through a Reshape that an alarm spoils."""
    op = nodes.op
    count = op("ReduceSum", op("Cast", alarm, to=onnx.TensorProto.FLOAT), keepdims=0)
    size = op("Add", op("Size", indexes), op("Cast", count, to=onnx.TensorProto.INT64))
    flat = op("Reshape", indexes, op("Reshape", size, nodes.constant([1])))
    # Two in a row could be merged into one that never fails.
    return op("Reshape", op("Neg", op("Neg", flat)), op("Shape", indexes))


def _watch(node: onnx.NodeProto, nodes: Nodes, element: int) -> str:
    op, constant = nodes.op, nodes.constant
    data, indexes = node.input[:2]
    if node.op_type in _ALONG_AN_AXIS:
        sizes = op("Gather", op("Shape", data), constant(walk.attribute(node, "axis", 0)))
    else:
        first = constant([walk.attribute(node, "batch_dims", 0)])
        count = op("Gather", op("Shape", indexes), constant([-1]))
        sizes = op("Slice", op("Shape", data), first, op("Add", first, count))
    wide, sizes = (op("Cast", each, to=element) for each in (indexes, sizes))
    above, below = op("Not", op("Less", wide, sizes)), op("Less", wide, op("Neg", sizes))
    alarm = op("Or", above, below, output=ALARM + node.name)
    if node.op_type != "Gather":
        # On a GPU these would touch memory that is not theirs, and end the process.
        node.input[1] = op("Where", alarm, constant(0), wide)
    return alarm
