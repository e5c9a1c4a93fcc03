"""Rules for ops that compute new values."""

from collections.abc import Iterable
from dataclasses import replace

from tensorkiln.compiler.rows.facts import (
    ONE,
    Coupled,
    Fact,
    Size,
    broadcast,
    broadcast_size,
    product,
)
from tensorkiln.compiler.rows.placing import (
    ACROSS,
    Apply,
    avoiding,
    placed,
    reshaped,
    row_axis,
    row_span,
)
from tensorkiln.compiler.rows.step import Step


def elementwise(step: Step) -> list[Fact]:
    return reshaped(step, broadcast([fact.sizes for fact in step.inputs]))


def _onward(step: Step, default: int) -> range:
    return range(step.axes(step.attribute("axis", default))[0], step.inputs[0].rank)


def softmax_axes(step: Step) -> Iterable[int]:
    return step.axes(step.attribute("axis", -1)) if step.opset >= 13 else _onward(step, 1)


def layer_norm(step: Step) -> list[Fact]:
    avoiding(step, _onward(step, -1))
    normalized = elementwise(step)[0]
    return [normalized, *(placed(step, row_axis(normalized))[1:] if step.output_count > 1 else ())]


def batch_norm(step: Step) -> list[Fact]:
    """Outside training it is elementwise, with statistics that run along the second axis."""
    data, *statistics = step.inputs
    trailing = (ONE,) * (data.rank - 2)
    return reshaped(step, broadcast([data.sizes, *(each.sizes + trailing for each in statistics)]))


def batch_first(step: Step) -> list[Fact]:
    """Ops that are defined on [N, ...], one example at a time."""
    if any(fact.axis for fact in step.inputs) or step.inputs[0].rank < 2:
        raise Coupled(ACROSS)
    return placed(step, row_axis(step.inputs[0]))


def single_output(apply: Apply) -> Apply:
    """For ops whose further outputs span the batch: training statistics, flat indexes."""

    def checked(step: Step) -> list[Fact]:
        if step.output_count > 1 or step.attribute("training_mode"):
            raise Coupled(ACROSS)
        return apply(step)

    return checked


def attention(step: Step) -> list[Fact]:
    # A mask is broadcast from the right, so the rows of a shorter one would meet the heads.
    if (mask := step.input(3)) and mask.axis is not None and mask.rank != 4:
        raise Coupled("lines the rows up with another dimension")
    return batch_first(step)


def batch_first_of_rank(*ranks: int) -> Apply:
    """The same, for ops whose output shapes ONNX does not always infer."""

    def apply(step: Step) -> list[Fact]:
        if step.output_count > len(ranks):
            raise Coupled("has outputs that no rule covers")
        step.inferred[:] = [
            replace(fact, shape=fact.shape or tuple(Size.unknown() for _ in range(rank)))
            for fact, rank in zip(step.inferred, ranks, strict=False)
        ]
        return batch_first(step)

    return apply


def reduction(step: Step) -> list[Fact]:
    data = step.inputs[0]
    if step.node.op_type.startswith("Arg"):
        axes = step.axes(step.attribute("axis", 0))
    else:
        axes = step.axes(step.argument("axes", 1, []))
    if not axes and not step.attribute("noop_with_empty_axes"):
        raise Coupled(ACROSS)
    avoiding(step, axes)
    shape = [ONE if axis in axes else size for axis, size in enumerate(data.sizes)]
    keep = step.attribute("keepdims", 1)
    return reshaped(step, [size for axis, size in enumerate(shape) if keep or axis not in axes])


def matmul(step: Step) -> list[Fact]:
    a, b = (list(fact.sizes) for fact in step.inputs[:2])
    if a[-1].has_rows or b[-2 if len(b) > 1 else 0].has_rows:
        raise Coupled("sums over rows")
    kept = a[-2:-1] + (b[-1:] if len(b) > 1 else [])
    return reshaped(step, [*broadcast([a[:-2], b[:-2]]), *kept])


def gemm(step: Step) -> list[Fact]:
    a, b, *bias = (fact.sizes for fact in step.inputs)
    rows, inner = a[::-1] if step.attribute("transA") else a
    depth, columns = b[::-1] if step.attribute("transB") else b
    if inner.has_rows or depth.has_rows:
        raise Coupled("sums over rows")
    return reshaped(step, broadcast([(rows, columns), *bias]))


def einsum(step: Step) -> list[Fact]:
    terms, arrow, result = step.attribute("equation").decode().replace(" ", "").partition("->")
    if not arrow:
        raise Coupled("does not spell out its output")
    # An ellipsis becomes digits, counted from the right as broadcasting does.
    dots = "9876543210"
    sizes: dict[str, Size] = {}
    for term, fact in zip(terms.split(","), step.inputs, strict=True):
        letters = term.replace("...", dots[len(dots) - (fact.rank - len(term) + 3) :])
        for letter, size in zip(letters, fact.sizes, strict=True):
            sizes[letter] = broadcast_size(sizes.get(letter, ONE), size)
    result = result.replace("...", "".join(digit for digit in dots if digit in sizes))
    if any(size.has_rows and letter not in result for letter, size in sizes.items()):
        raise Coupled("sums over rows")
    return reshaped(step, [sizes[letter] for letter in result])


def resize(step: Step) -> list[Fact]:
    data = step.inputs[0]
    axes = step.axes(step.attribute("axes", range(data.rank)))
    if step.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize":
        raise Coupled("may crop across rows")
    # Short of an image's rank, the runtime blends along every axis, and 0 times infinity is NaN.
    if step.attribute("mode", b"nearest") != b"nearest" and (data.rank < 4 or data.axis):
        raise Coupled("interpolates across rows")
    if (sizes := step.input(3)) is None:
        scales = step.argument("scales", 1 if step.opset < 11 else 2)
        changed = [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1]
        return placed(step, avoiding(step, changed), rank=data.rank)
    if sizes.values is None or step.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise Coupled("computes its sizes as it runs")
    wanted = dict(zip(axes, sizes.values, strict=True))
    shape = [wanted.get(axis, size) for axis, size in enumerate(data.sizes)]
    if shape[row_axis(data)] != row_span(data):
        raise Coupled(ACROSS)
    return reshaped(step, shape)


def quantize(step: Step) -> list[Fact]:
    per_axis = product(step.inputs[1].sizes) != ONE
    if step.attribute("block_size"):
        raise Coupled("scales blocks that may span rows")
    avoiding(step, step.axes(step.attribute("axis", 1)) if per_axis else ())
    return reshaped(step, step.inputs[0].sizes)


def recurrent(step: Step) -> list[Fact]:
    if step.attribute("layout"):
        raise Coupled("uses a layout that no rule covers")
    # The sequence, its lengths and the initial states. The other inputs are weights.
    expected = {0: 1, 4: 0, 5: 1, 6: 1}
    for position in range(len(step.node.input)):
        if (fact := step.input(position)) and fact.axis != expected.get(position):
            raise Coupled("runs along the rows as if they were time")
    axes = [axis for axis, name in zip((2, 1, 1), step.node.output, strict=False) if name]
    return placed(step, *axes)
