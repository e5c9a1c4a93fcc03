"""Ops that the exporters get wrong for some values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.onnx._internal.torchscript_exporter.symbolic_opset9 import _floor_divide

from tensorkiln.formats import near_zero

OPSET = 20

_FORMULAS = {"log1p": near_zero.log1p, "expm1": near_zero.expm1}


def register_for_scripts() -> None:
    # The exporter rounds these toward zero, which only a negative operand would show.
    handlers = dict.fromkeys(("floor_divide", "floordiv"), _floor_divide)
    handlers |= {name: partial(_in_script, formula) for name, formula in _FORMULAS.items()}
    for name, handler in handlers.items():
        torch.onnx.register_custom_op_symbolic(f"aten::{name}", handler, OPSET)


def for_programs() -> dict[Any, Callable[..., Any]]:
    return {getattr(torch.ops.aten, name).default: _in_program(f) for name, f in _FORMULAS.items()}


def _in_script(formula: Callable[..., Any], graph: Any, x: Any) -> Any:
    # The exporter gives a lone number the type of the tensor that it meets.
    return formula(graph.op, lambda n: graph.op("Constant", value_t=torch.tensor(float(n))), x)


def _in_program(formula: Callable[..., Any]) -> Callable[..., Any]:
    # Slow to import, and not needed for TorchScript.
    from onnxscript import opset20 as ops

    def handler(x: Any) -> Any:
        def number(value: int) -> Any:
            return ops.CastLike(ops.Constant(value_int=value), x)

        return formula(lambda op, *inputs: getattr(ops, op)(*inputs), number, x)

    return handler
