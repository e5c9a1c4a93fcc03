"""Makes the reductions of a converted model treat NaN and empty axes as its framework does.

Verification feeds neither, and ONNX Runtime would turn both into numbers that look right.
"""

import math

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.interface import datatype_of, shape_of
from tensorkiln.formats.onnx.repairs.splice import Splice, inferred_types, replace_nodes
from tensorkiln.tensors import FLOATS, Shape

_OPS = {"ReduceMax", "ReduceMin", "ReduceMean", "ArgMax", "ArgMin"}


def match_framework(model: onnx.ModelProto, framework: str) -> None:
    """For opset 18 and later, which all converters here write."""
    nodes = list(walk.all_nodes(model))
    if _OPS.isdisjoint(node.op_type for node in nodes):
        return
    types, constants = inferred_types(model), walk.constants_of(model)
    normalizing = _normalizing_means(nodes)

    def spell_out(splice: Splice) -> str | None:
        node = splice.node
        type_ = types.get(node.input[0]) if node.op_type in _OPS else None
        if type_ is None or datatype_of(type_.elem_type) not in FLOATS:
            return None
        if node.op_type.startswith("Arg"):
            return (
                _first_nan(splice) if framework == "torch" else _skip_nan(splice, type_.elem_type)
            )
        if node.op_type != "ReduceMean":
            return _spread_nan(splice)
        if node.output[0] in normalizing or _is_never_empty(node, shape_of(type_), constants):
            return None
        return _nan_if_empty(splice, type_.elem_type)

    replace_nodes(model, spell_out)


def _spread_nan(splice: Splice) -> str:
    x = splice.node.input[0]
    # A sum of magnitudes is NaN only if one of them is, and is the quickest way to find out.
    total = splice.same(splice.op("Abs", x), "ReduceSum")
    return splice.op("Where", splice.op("IsNaN", total), total, splice.same(x))


def _first_nan(splice: Splice) -> str:
    """To PyTorch, a NaN is both the greatest and the least."""
    op, node, x = splice.op, splice.node, splice.node.input[0]
    marks = op("Cast", op("IsNaN", x), to=onnx.TensorProto.FLOAT)
    axes = op("Constant", value_ints=[walk.attribute(node, "axis", 0)])
    count = op("ReduceSum", marks, axes, keepdims=walk.attribute(node, "keepdims", 1))
    has_nan = op("Cast", count, to=onnx.TensorProto.BOOL)
    return op("Where", has_nan, splice.same(marks, "ArgMax"), splice.same(x))


def _skip_nan(splice: Splice, element: int) -> str:
    """TensorFlow skips every NaN, and ONNX Runtime all but one that comes first."""
    op, x = splice.op, splice.node.input[0]
    loser = op("Constant", value_float=-math.inf if splice.node.op_type == "ArgMax" else math.inf)
    return splice.same(op("Where", op("IsNaN", x), op("Cast", loser, to=element), x))


def _nan_if_empty(splice: Splice, element: int) -> str:
    """The runtime gives 0, which is divided by 0 then, and otherwise by 1."""
    op, (x, *axes) = splice.op, splice.node.input
    sizes = op("Gather", op("Shape", x), axes[0]) if any(axes) else op("Shape", x)
    least = op("ReduceMin", op("Cast", sizes, to=onnx.TensorProto.FLOAT), keepdims=0)
    return op("Div", splice.same(x), op("Cast", op("Sign", least), to=element))


def _is_never_empty(
    mean: onnx.NodeProto, shape: Shape | None, constants: dict[str, onnx.TensorProto]
) -> bool:
    if shape is None:
        return False
    given = constants.get(mean.input[1]) if len(mean.input) > 1 else None
    axes = range(len(shape)) if given is None else onnx.numpy_helper.to_array(given).flat
    return all(shape[axis] > 0 for axis in axes)


def _normalizing_means(nodes: list[onnx.NodeProto]) -> set[str]:
    """Those in `x - mean(x)` and `sqrt(mean(..) + epsilon)`, which runtimes fuse as they are.

    Where such an axis is empty, so is the normalized tensor.
    """
    means = {
        node.output[0]: node.input[0]
        for node in nodes
        if node.op_type == "ReduceMean" and walk.attribute(node, "keepdims", 1)
    }
    rooted = {node.input[0] for node in nodes if node.op_type == "Sqrt"}
    found = set()
    for node in nodes:
        if node.op_type == "Sub" and means.get(node.input[1]) == node.input[0]:
            found.add(node.input[1])
        elif node.op_type == "Add" and node.output[0] in rooted:
            found.update(name for name in node.input if name in means)
    return found
