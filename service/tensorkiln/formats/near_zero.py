"""`log1p` and `expm1` in ONNX's ops. Every converter writes them so that 1e-8 gives 0.

Each function takes a converter's way to add a node, and its way to add a number of the type of `x`.
"""

from collections.abc import Callable
from typing import Any


def log1p(op: Callable[..., Any], number: Callable[[int], Any], x: Any) -> Any:
    """The logarithm of the rounded sum, less what the rounding added to it."""
    total = op("Add", x, number(1))
    rough = op("Log", total)
    # Abs keeps an optimizer from cancelling the two ones.
    excess = op("Div", op("Sub", op("Sub", op("Abs", total), number(1)), x), total)
    return op("Where", op("IsNaN", excess), rough, op("Sub", rough, excess))


def expm1(op: Callable[..., Any], number: Callable[[int], Any], x: Any) -> Any:
    return op("Mul", op("Tanh", op("Div", x, number(2))), op("Add", op("Exp", x), number(1)))
