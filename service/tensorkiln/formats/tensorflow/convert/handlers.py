"""Ops that tf2onnx lacks, or gets wrong for some values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto
from tf2onnx import utils
from tf2onnx.onnx_opset.controlflow import Select
from tf2onnx.onnx_opset.logical import GreaterLess
from tf2onnx.onnx_opset.math import FloorDiv, FloorMod
from tf2onnx.onnx_opset.tensor import GatherV2, OneHot, TopKV2

from tensorkiln.formats import near_zero


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    """Keras computes GELU with it."""
    _become(graph, node, "Sub", _like(graph, node, 1), _make(graph, "Erf", node.input[0]))


def _by_formula(formula: Callable[..., Any], graph: Any, node: Any, *_: Any) -> None:
    result = formula(partial(_make, graph), partial(_like, graph, node), node.input[0])
    _become(graph, node, "Identity", result)


def _floor_div(graph: Any, node: Any, *_: Any) -> None:
    if _dtype(graph, node).kind != "i":
        FloorDiv.version_6(graph, node)
        return
    # Div rounds towards zero, so it is given an exact multiple.
    dividend, divisor = node.input
    multiple = _make(graph, "Sub", dividend, _make(graph, "Mod", dividend, divisor))
    _become(graph, node, "Div", multiple, divisor)


def _floor_mod(graph: Any, node: Any, *_: Any) -> None:
    if _dtype(graph, node).kind == "i":
        node.type = "Mod"
    else:
        FloorMod.version_7(graph, node)


def _one_hot(graph: Any, node: Any, *_: Any) -> None:
    """A negative index is to set nothing. ONNX counts it from the end, but ignores `depth`."""
    if _dtype(graph, node).kind == "i":
        index, depth = node.input[:2]
        beyond = graph.make_node("Cast", [depth], attr={"to": graph.get_dtype(index)}).output[0]
        is_negative = _make(graph, "Less", index, _like(graph, node, 0))
        graph.replace_input(node, index, _make(graph, "Where", is_negative, beyond, index), 0)
    OneHot.version_13(graph, node)


def _gather(graph: Any, node: Any, *_: Any) -> None:
    """A negative index is an error. ONNX counts it from the end, so it is moved out of range."""
    index = node.input[1]
    if not node.inputs[1].is_const():
        dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(index))
        zero, beyond = (
            graph.make_const(utils.make_name("n"), np.array(number, dtype)).output[0]
            for number in (0, np.iinfo(dtype).max)
        )
        checked = _make(graph, "Where", _make(graph, "Less", index, zero), beyond, index)
        graph.replace_input(node, index, checked, 1)
    GatherV2.version_12(graph, node)


def _compare(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx compares integers as 32-bit floats, which have 24 bits."""
    if _dtype(graph, node) not in (np.int32, np.int64):
        GreaterLess.version_7(graph, node)
        return
    # In a loop's condition, the counter is later swapped for one of 64 bits.
    wide = (graph.make_node("Cast", [each], attr={"to": TensorProto.INT64}) for each in node.input)
    graph.replace_inputs(node, [cast.output[0] for cast in wide])


def _top_k(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx sorts everything as 32-bit floats, so its cast is taken out again."""
    values, is_wide = node.input[0], _dtype(graph, node) in (np.int32, np.int64, np.float64)
    node.type = "TopK"
    TopKV2.version_13(graph, node)
    if is_wide:
        graph.replace_input(node, node.input[0], values, 0)


def _select(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx would multiply both sides by the mask, so a NaN on the unchosen one gets through."""
    if graph.get_dtype(node.output[0]) in (TensorProto.FLOAT, TensorProto.DOUBLE):
        node.set_attr("handles_nan", True)
    Select.version_9(graph, node)


def _dtype(graph: Any, node: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(utils.map_onnx_to_numpy_type(graph.get_dtype(node.input[0])))
    return dtype


def _like(graph: Any, node: Any, number: int) -> Any:
    return graph.make_const(utils.make_name("n"), np.array(number, _dtype(graph, node))).output[0]


def _make(graph: Any, op: str, *inputs: str) -> Any:
    return graph.make_node(op, list(inputs)).output[0]


def _become(graph: Any, node: Any, op: str, *inputs: str) -> None:
    node.type = op
    graph.replace_inputs(node, list(inputs))


HANDLERS: dict[str, tuple[Callable[..., None], list[str]]] = {
    "Erfc": (_erfc, []),
    "Expm1": (partial(_by_formula, near_zero.expm1), []),
    "FloorDiv": (_floor_div, []),
    "FloorMod": (_floor_mod, []),
    "GatherV2": (_gather, []),
    "Greater": (_compare, []),
    "Less": (_compare, []),
    "Log1p": (partial(_by_formula, near_zero.log1p), []),
    "OneHot": (_one_hot, []),
    "Select": (_select, []),
    "SelectV2": (_select, []),
    "TopKV2": (_top_k, []),
}
