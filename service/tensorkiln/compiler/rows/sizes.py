"""Follows the little sums that exporters do on shapes, so that a Reshape's target is known."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.rows.facts import ONE, ROWS, Coupled, Fact, Size, product
from tensorkiln.compiler.rows.step import MOST_VALUES, Step, as_sizes, constant_fact, numbers_of
from tensorkiln.tensors import Array

_WIDE_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


class _Unknown(Exception):
    """The values cannot be followed."""


def evaluate(step: Step) -> Fact | None:
    """The node's output with its values, if it is such a sum."""
    op = step.node.op_type
    if op == "Constant":
        return _constant(step)
    if op == "Identity":
        return step.inputs[0]
    if op not in _SUMS or step.node.domain not in ("", "ai.onnx"):
        return None
    if op not in ("Shape", "Size") and any(fact.values is None for fact in step.inputs):
        return None
    try:
        values = np.asarray(_SUMS[op](step, *(fact.values for fact in step.inputs)), object)
    except (_Unknown, IndexError, ValueError):
        return None
    return Fact(step.inferred[0].element_type, tuple(map(Size, values.shape)), values=values)


def _constant(step: Step) -> Fact | None:
    [attribute] = step.node.attribute
    value = step.attribute(attribute.name)
    if attribute.name.startswith(("value_int", "value_float")):
        array = np.array(value, np.int64 if "int" in attribute.name else np.float32)
        value = onnx.numpy_helper.from_array(array)
    return constant_fact(value) if isinstance(value, onnx.TensorProto) else None


def _numbers(step: Step, position: int) -> Array:
    if (numbers := numbers_of(step.inputs[position])) is None:
        raise _Unknown
    return numbers


def _sizes(step: Step) -> tuple[Size, ...]:
    if step.inputs[0].shape is None:
        raise _Unknown
    return step.inputs[0].shape


def _each(operation: Callable[..., Size]) -> Callable[..., Any]:
    return lambda _, *operands: np.frompyfunc(operation, len(operands), 1)(*operands)


def _opaque(*operands: Size) -> Size:
    if any(size.has_rows for size in operands):
        raise Coupled("computes with the number of rows")
    return Size.any_integer()


def _growing(a: Size, b: Size) -> Size:
    """The unknown result of a sum or a quotient, which two dimensions cannot make negative."""
    result = _opaque(a, b)
    return Size.unknown() if a.is_natural and b.is_natural else result


def _add(a: Size, b: Size, sign: int = 1) -> Size:
    if b.factor == 0:
        return a
    if a.symbols or b.symbols:
        return _growing(a, b) if sign > 0 else _opaque(a, b)
    return Size(a.factor + sign * b.factor)


def _multiply(a: Size, b: Size) -> Size:
    return _opaque(a, b) if a.has_rows and b.has_rows else a * b


def _extreme(choose: Callable[..., int], *sizes: Size) -> Size:
    # There is always a row, so a count of rows is at least 1.
    distinct = set(sizes) - ({ONE} if choose is max and ROWS in sizes else set())
    if len(distinct) == 1:
        return distinct.pop()
    if any(size.symbols for size in sizes):
        return _opaque(*sizes)
    return Size(choose(size.factor for size in sizes))


def _equal(a: Size, b: Size) -> Size:
    if a == b or not (a.symbols or b.symbols):
        return Size(int(a == b))
    # Exporters test sizes against -1. A dimension is never negative, but a sum might be.
    if any(x.number == -1 and y.is_natural for x, y in ((a, b), (b, a))):
        return Size(0)
    return _opaque(a, b)


def _where(condition: Size, a: Size, b: Size) -> Size:
    if condition.symbols:
        return _opaque(condition, a, b)
    return a if condition.factor else b


def _cast(step: Step, values: Array) -> Array:
    if step.attribute("to") not in _WIDE_INTEGERS:
        raise _Unknown
    return values


def _slice(step: Step, values: Array, *_: Array) -> Array:
    if any(numbers_of(fact) is None for fact in step.inputs[1:]):
        raise _Unknown
    starts, ends = step.argument("starts", 1), step.argument("ends", 2)
    axes = step.argument("axes", 3, range(len(starts)))
    strides = step.argument("steps", 4, [1] * len(starts))
    ranges = [slice(None)] * values.ndim
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        # Going backwards, ONNX and Python clamp bounds that lie far outside in different ways.
        if stride < 0 and (start < -values.shape[axis] or end >= values.shape[axis]):
            raise _Unknown
        ranges[axis] = slice(start, end, stride)
    return values[tuple(ranges)]


def _fill(step: Step, _: Array) -> Array:
    shape, value = _numbers(step, 0), step.attribute("value")
    if value is None or value.data_type not in _WIDE_INTEGERS or shape.prod() > MOST_VALUES:
        raise _Unknown
    return as_sizes(np.full(shape, onnx.numpy_helper.to_array(value).item()))


def _product(step: Step, values: Array, *_: Array) -> Any:
    if values.ndim != 1 or (
        step.attribute("noop_with_empty_axes") and not step.argument("axes", 1)
    ):
        raise _Unknown
    total = np.frompyfunc(_multiply, 2, 1).reduce(values, initial=ONE)
    return [total] if step.attribute("keepdims", 1) else total


_SUMS: dict[str, Callable[..., Any]] = {
    "Shape": lambda s, _: list(_sizes(s)[s.attribute("start", 0) : s.attribute("end")]),
    "Size": lambda s, _: product(_sizes(s)),
    "Gather": lambda s, data, _: np.take(data, _numbers(s, 1), s.attribute("axis", 0)),
    "Concat": lambda s, *parts: np.concatenate(parts, s.attribute("axis")),
    "Unsqueeze": lambda s, data, *_: np.expand_dims(data, tuple(s.argument("axes", 1))),
    "Squeeze": lambda s, data, *_: np.squeeze(data, tuple(s.argument("axes", 1, ())) or None),
    "Reshape": lambda s, data, _: data.reshape(_numbers(s, 1)),
    "Transpose": lambda s, data: data.transpose(s.attribute("perm")),
    "Slice": _slice,
    "Cast": _cast,
    "ConstantOfShape": _fill,
    "ReduceProd": _product,
    "Add": _each(_add),
    "Sub": _each(lambda a, b: _add(a, b, -1)),
    "Mul": _each(_multiply),
    "Div": _each(lambda a, b: a.over(b) or _growing(a, b)),
    "Max": _each(partial(_extreme, max)),
    "Min": _each(partial(_extreme, min)),
    "Equal": _each(_equal),
    "Where": _each(_where),
    "Abs": _each(
        lambda a: Size(abs(a.factor), a.symbols) if a.is_natural or not a.symbols else _opaque(a)
    ),
    "Mod": _each(lambda a, b: Size(a.factor % b.factor) if _naturals(a, b) else _opaque(a, b)),
}


def _naturals(*sizes: Size) -> bool:
    return all(not size.symbols and size.factor > 0 for size in sizes)
