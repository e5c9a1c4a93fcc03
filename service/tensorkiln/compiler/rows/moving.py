"""Rules for ops that pick or rearrange values."""

from dataclasses import replace

from tensorkiln.compiler.rows.facts import ONE, ZERO, Coupled, Fact, Size, product
from tensorkiln.compiler.rows.placing import ACROSS, avoiding, placed, reshaped, row_axis
from tensorkiln.compiler.rows.step import Step

_TO_THE_END = 2**31 - 1


def gather(step: Step) -> list[Fact]:
    data, indexes = step.inputs
    [axis] = step.axes(step.attribute("axis", 0))
    if data.axis == axis:
        raise Coupled("picks rows by their place in the batch")
    return reshaped(step, data.sizes[:axis] + indexes.sizes + data.sizes[axis + 1 :])


def gather_elements(step: Step) -> list[Fact]:
    data, indexes = step.inputs
    if avoiding(step, step.axes(step.attribute("axis", 0))) != indexes.axis:
        raise Coupled(ACROSS)
    return reshaped(step, indexes.sizes[: data.rank])


def extract_features(step: Step) -> list[Fact]:
    data, indexes = step.inputs
    if data.axis == data.rank - 1:
        raise Coupled("picks rows by their place in the batch")
    [picked] = reshaped(step, [*(data.sizes[:-1] or [ONE]), product(indexes.sizes)])
    return [replace(picked, outer=product(indexes.sizes[: indexes.axis or 0]) * picked.outer)]


def one_hot(step: Step) -> list[Fact]:
    indexes = step.inputs[0]
    [axis] = step.axes(step.attribute("axis", -1), indexes.rank + 1)
    return placed(step, row_axis(indexes) + (axis <= row_axis(indexes)), rank=indexes.rank + 1)


def concat(step: Step) -> list[Fact]:
    axis = avoiding(step, step.axes(step.attribute("axis")))
    if any(fact.axis != axis for fact in step.inputs):
        raise Coupled("lines the rows up with another dimension")
    return placed(step, axis)


def transpose(step: Step) -> list[Fact]:
    data = step.inputs[0]
    order = step.attribute("perm", range(data.rank)[::-1])
    return reshaped(step, [data.sizes[axis] for axis in order])


def squeeze(step: Step) -> list[Fact]:
    axes = step.axes(step.argument("axes", 1, []))
    if not axes:
        raise Coupled("drops the row axis whenever there is one row")
    return reshaped(step, [s for axis, s in enumerate(step.inputs[0].sizes) if axis not in axes])


def unsqueeze(step: Step) -> list[Fact]:
    shape, axes = list(step.inputs[0].sizes), step.argument("axes", 1)
    for axis in sorted(step.axes(axes, len(shape) + len(axes))):
        shape.insert(axis, ONE)
    return reshaped(step, shape)


def sliced_shape(step: Step) -> list[Size]:
    """ONNX's inference forgets every size when one bound is computed."""
    data, starts = step.inputs[0], step.input(1)
    count = len(step.attribute("starts")) if starts is None else starts.sizes[0].number
    if count is None:
        raise Coupled("computes its axes as it runs")
    shape = list(data.sizes)
    for index, axis in enumerate(step.axes(step.argument("axes", 3, range(count)))):
        if axis != data.axis:
            inferred = step.inferred[0].shape
            clipped = _clipped(step, index, shape[axis])
            shape[axis] = clipped or (inferred[axis] if inferred else Size.unknown())
        elif (
            step.argument("starts", 1)[index] != 0
            or step.argument("ends", 2)[index] < _TO_THE_END
            or step.argument("steps", 4, [1] * count)[index] != 1
        ):
            raise Coupled("picks rows by their place in the batch")
    return shape


def _clipped(step: Step, index: int, size: Size) -> Size | None:
    """The size of table[:length]."""
    start, end, stride = (
        default if fact is None else None if fact.values is None else fact.values.flat[index]
        for fact, default in ((step.input(1), None), (step.input(2), None), (step.input(4), ONE))
    )
    if (start, stride) == (ZERO, ONE) and end and end.symbols and end.is_natural and size.number:
        return end.clipped(size.number)
    return None


def padded_axes(step: Step) -> list[int]:
    pads = step.argument("pads", 1)
    axes = step.axes(step.argument("axes", 3, range(len(pads) // 2)))
    return [axis for index, axis in enumerate(axes) if any(pads[index :: len(axes)])]
