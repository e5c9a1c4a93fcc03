"""The rules tell which inputs steer an op, and so also whether values can change a run's cost."""

from collections.abc import Sequence

import onnx

from tensorkiln.compiler.rows.rules import rule_for
from tensorkiln.compiler.rows.shaping import SHAPING
from tensorkiln.formats.onnx import walk
from tensorkiln.tensors import Signature

_STEADY_WITHOUT_RULE = ("GatherND", "ScatterElements", "ScatterND")


def is_steady(model: onnx.ModelProto, signature: Signature) -> bool:
    """Whether the shapes of the inputs fix the cost of a run, whatever their values."""
    if any(spec.datatype == "BYTES" for spec in (*signature.inputs, *signature.outputs)):
        return False
    varying = {spec.name for spec in signature.inputs}
    for node in model.graph.node:
        if any(walk.subgraphs(node)):
            return False
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(node.input):
            if not varying.isdisjoint(_steering_inputs(node)):
                return False
            varying.update(filter(None, node.output))
    return True


def _steering_inputs(node: onnx.NodeProto) -> Sequence[str]:
    """Of an op that is not known, any may be one."""
    if node.op_type in _STEADY_WITHOUT_RULE:
        return ()
    if node.op_type in SHAPING:
        return node.input if node.op_type == "ConstantOfShape" else node.input[1:]
    rule = rule_for(node)
    return rule.steering_inputs(node) if rule else node.input
