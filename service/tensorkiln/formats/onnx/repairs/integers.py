"""Spells out the INT64 ops that ONNX Runtime's CPU kernels get wrong for large values.

Its Max of 3000000000 and 0 is 0, and its sums pass through doubles. Timestamps and hashed ids are
that large, and verification cannot notice, since its reference runs the same kernels.
"""

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.repairs.splice import Splice, inferred_types, replace_nodes

_OPS = {"Max", "Min", "Clip", "Sign", "ReduceMax", "ReduceMin", "ReduceSum"}
_HALF = 2**31
_INT64, _DOUBLE = onnx.TensorProto.INT64, onnx.TensorProto.DOUBLE
# From here on, every op that is used below takes the types that it is given.
_OLDEST_OPSET = 11


def mend_wide_integers(model: onnx.ModelProto) -> None:
    nodes = list(walk.all_nodes(model))
    if walk.opsets_of(model).get("", 0) < _OLDEST_OPSET or _OPS.isdisjoint(
        n.op_type for n in nodes
    ):
        return
    types = inferred_types(model)
    # Only where a request's values arrive: sizes are small, and sums on them must stay legible.
    varying = walk.derived_from(
        (node for node in nodes if node.op_type not in ("Shape", "Size")),
        (value.name for graph in walk.all_graphs(model) for value in graph.input),
    )
    wide = {name for name in varying & types.keys() if types[name].elem_type == _INT64}

    def spell_out(splice: Splice) -> str | None:
        op = splice.node.op_type
        if op not in _OPS or splice.node.output[0] not in wide:
            return None
        return (_sign if op == "Sign" else _reduce if op.startswith("Reduce") else _bound)(splice)

    replace_nodes(model, spell_out)


def _sign(splice: Splice) -> str:
    tests = (splice.op(op, splice.node.input[0], splice.integer(0)) for op in ("Greater", "Less"))
    return splice.op("Sub", *(splice.op("Cast", test, to=_INT64) for test in tests))


def _bound(splice: Splice) -> str:
    op, (x, *bounds) = splice.node.op_type, splice.node.input
    for position, bound in enumerate(bounds):
        if bound:
            test = "Greater" if op == "Max" or (op, position) == ("Clip", 0) else "Less"
            x = splice.op("Where", splice.op(test, bound, x), bound, x)
    return x


def _reduce(splice: Splice) -> str:
    """In two halves, each of which a double holds exactly."""
    op, same, x = splice.op, splice.same, splice.node.input[0]
    half = splice.integer(_HALF)
    low = op("Mod", x, half)
    high = op("Div", op("Sub", x, low), half)
    if splice.node.op_type == "ReduceSum":
        high, low = same(high), same(low)
    else:
        highs, lows = op("Cast", high, to=_DOUBLE), op("Cast", low, to=_DOUBLE)
        is_best = op("Equal", high, op("Cast", same(highs, keepdims=1), to=_INT64))
        loser = splice.integer(0 if splice.node.op_type == "ReduceMax" else _HALF)
        lows = op("Where", is_best, lows, op("Cast", loser, to=_DOUBLE))
        high, low = op("Cast", same(highs), to=_INT64), op("Cast", same(lows), to=_INT64)
    return op("Add", op("Mul", high, half), low)
