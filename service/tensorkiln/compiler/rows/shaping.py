"""Ops that are told their output's shape. Only these may be given the number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorkiln.compiler.rows.facts import ONE, ROWS, Coupled, Fact, Size, broadcast, product
from tensorkiln.compiler.rows.step import Step

_REGROUPS = "regroups values across rows"


def _target(step: Step) -> list[Size]:
    shape = step.inputs[-1]
    if shape.axis is not None:
        raise Coupled("takes its shape from the rows' values")
    if shape.values is not None:
        # A computed value may be the -1 that stands for some other size.
        return [s if s.is_natural or not s.symbols else _some_size(s) for s in shape.values.flat]
    if (length := shape.sizes[0].number if shape.sizes else None) is None:
        raise Coupled("has a tensor of unknown rank")
    return [Size.unknown() for _ in range(length)]


def _some_size(value: Size) -> Size:
    if value.has_rows:
        raise Coupled("computes with the number of rows")
    return Size.unknown()


def _shaped(like: Fact, shape: Sequence[Size], outer: Size = ONE) -> Fact:
    if product(shape).symbols.count(ROWS.symbols[0]) > 1:
        raise Coupled("pairs each row with every other")
    return Fact(like.element_type, tuple(shape), outer)


def regroup(data: Fact, shape: Sequence[Size]) -> Fact:
    """Another shape for the same elements. Rows stay whole if either side of them is unchanged."""
    result = _shaped(data, shape)
    old, new = data.axis, result.axis
    if old is None and new is None:
        return result
    if old is None or new is None:
        raise Coupled(_REGROUPS)
    outer = (product(data.sizes[:old]) * data.outer).over(product(shape[:new]))
    if outer and shape[new].over(outer * ROWS):
        return replace(result, outer=outer)
    inner = product(data.sizes[old:]).over(data.outer * ROWS * product(shape[new + 1 :]))
    if outer := inner and shape[new].over(inner * ROWS):
        return replace(result, outer=outer)
    raise Coupled(_REGROUPS)


def _reshape(step: Step) -> Fact:
    data, shape = step.inputs[0], _target(step)
    if not step.attribute("allowzero"):
        shape = [data.sizes[axis] if size == Size(0) else size for axis, size in enumerate(shape)]
    if Size(-1) in shape:
        axis = shape.index(Size(-1))
        others = product(shape[:axis] + shape[axis + 1 :])
        rest = None if data.shape is None else product(data.shape).over(others)
        shape[axis] = rest or Size.unknown()
    return regroup(data, shape)


def _flatten(step: Step) -> Fact:
    data, axis = step.inputs[0], step.attribute("axis", 1)
    return regroup(data, (product(data.sizes[:axis]), product(data.sizes[axis:])))


def _expand(step: Step) -> Fact:
    data = step.inputs[0]
    return _shaped(data, broadcast([data.sizes, _target(step)]), data.outer)


def _tile(step: Step) -> Fact:
    data, repeats = step.inputs[0], _target(step)
    outer = data.outer if data.axis is None else repeats[data.axis] * data.outer
    return _shaped(data, [a * b for a, b in zip(data.sizes, repeats, strict=True)], outer)


SHAPING: dict[str, Callable[[Step], Fact]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Expand": _expand,
    "Tile": _tile,
    "ConstantOfShape": lambda step: _shaped(step.inferred[0], _target(step)),
}
