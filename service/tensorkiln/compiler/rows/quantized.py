"""Ops on statically quantized tensors treat rows as the plain ops that they stand for do."""

from dataclasses import replace

import onnx

from tensorkiln.compiler.rows.facts import Coupled
from tensorkiln.compiler.rows.step import Step

# The plain op, and which inputs are its operands. The others are scales and zero points.
_PLAIN = {
    "QLinearAdd": ("Add", slice(0, 4, 3)),
    "QLinearMul": ("Mul", slice(0, 4, 3)),
    "QLinearMatMul": ("MatMul", slice(0, 4, 3)),
    "QGemm": ("Gemm", slice(0, 7, 3)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearSoftmax": ("Softmax", slice(1)),
    "QLinearSigmoid": ("Sigmoid", slice(1)),
    "QLinearLeakyRelu": ("LeakyRelu", slice(1)),
    "QLinearAveragePool": ("AveragePool", slice(1)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
}
_OWN_ATTRIBUTES = ("channels_last", "opset")


def as_plain(step: Step) -> Step | None:
    if step.node.op_type not in _PLAIN or step.attribute("channels_last"):
        return None
    op, operands = _PLAIN[step.node.op_type]
    names = list(step.node.input)
    node = onnx.helper.make_node(op, names[operands], step.node.output, step.node.name)
    node.attribute.extend(each for each in step.node.attribute if each.name not in _OWN_ATTRIBUTES)
    del names[operands]
    if any(step.facts[name].axis is not None for name in names if name):
        raise Coupled("takes its scale from the rows' values")
    floats = {
        name: replace(step.facts[name], element_type=onnx.TensorProto.FLOAT)
        for name in node.input
        if name
    }
    return Step(node, {"": step.attribute("opset", step.opsets[""])}, floats)
