"""Ops that tf2onnx lacks, or gets wrong for negative integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tf2onnx import utils
from tf2onnx.onnx_opset.math import FloorDiv, FloorMod
from tf2onnx.onnx_opset.tensor import OneHot


def _erfc(graph: Any, node: Any, *_: Any) -> None:
    """Keras computes GELU with it."""
    _become(graph, node, "Sub", _like(graph, node, 1), _make(graph, "Erf", node.input[0]))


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
    "FloorDiv": (_floor_div, []),
    "FloorMod": (_floor_mod, []),
    "OneHot": (_one_hot, []),
}
