"""For each op that keeps rows apart: where the row axis goes, and what would mix it.

A rule is asked only when some input has rows. It returns the node's outputs or raises `Coupled`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tensorkiln.compiler.rows.facts import ONE, Coupled, Fact, Size, product
from tensorkiln.compiler.rows.shaping import broadcast_size
from tensorkiln.compiler.rows.step import Step

_ACROSS = "works across rows"
_TO_THE_END = 2**31 - 1


@dataclass(frozen=True)
class Rule:
    apply: Callable[[Step], list[Fact]]
    data_inputs: int | None = None
    """How many leading inputs may depend on a request's values. The rest steer the op."""


def _carrier(facts: Iterable[Fact]) -> Fact:
    """One of the tensors with rows, all of which must arrange them alike."""
    first, *others = (fact for fact in facts if fact.axis is not None)
    if any((_span(other), other.outer) != (_span(first), first.outer) for other in others):
        raise Coupled("lines the rows up with another dimension")
    return first


def _axis(fact: Fact) -> int:
    if fact.axis is None:
        raise Coupled(_ACROSS)
    return fact.axis


def _span(fact: Fact) -> Size:
    return fact.sizes[_axis(fact)]


def _placed(step: Step, *axes: int, rank: int | None = None) -> list[Fact]:
    """The inferred outputs, with the rows on these axes. The last axis serves any more outputs."""
    carrier = _carrier(step.inputs)
    outputs = []
    for index, fact in enumerate(step.inferred):
        if fact.shape is None and rank is not None:
            fact = replace(fact, shape=tuple(Size.unknown() for _ in range(rank)))
        shape = list(fact.sizes)
        shape[axes[min(index, len(axes) - 1)]] = _span(carrier)
        if sum(size.has_rows for size in shape) > 1:
            raise Coupled("pairs each row with every other")
        outputs.append(Fact(fact.element_type, tuple(shape), carrier.outer))
    return outputs


def _broadcast(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    padded = ([ONE] * (rank - len(shape)) + list(shape) for shape in shapes)
    return tuple(reduce(broadcast_size, sizes) for sizes in zip(*padded, strict=True))


def _reshaped(step: Step, shape: Sequence[Size]) -> list[Fact]:
    if sum(size.has_rows for size in shape) != 1:
        raise Coupled(_ACROSS)
    outer = _carrier(step.inputs).outer
    return [Fact(fact.element_type, tuple(shape), outer) for fact in step.inferred]


def _elementwise(step: Step) -> list[Fact]:
    return _reshaped(step, _broadcast([fact.sizes for fact in step.inputs]))


def _avoiding(step: Step, axes: Iterable[int]) -> int:
    """The first input's row axis, which must not be among those that the op works along."""
    axis = _axis(step.inputs[0])
    if axis in axes:
        raise Coupled(_ACROSS)
    return axis


def _along(axes_of: Callable[[Step], Iterable[int]]) -> Callable[[Step], list[Fact]]:
    return lambda step: _placed(step, _avoiding(step, axes_of(step)), rank=step.inputs[0].rank)


def _axis_attribute(default: int) -> Callable[[Step], list[Fact]]:
    return _along(lambda step: step.axes(step.attribute("axis", default)))


def _onward(step: Step, default: int) -> range:
    return range(step.axes(step.attribute("axis", default))[0], step.inputs[0].rank)


def _softmax_axes(step: Step) -> Iterable[int]:
    return step.axes(step.attribute("axis", -1)) if step.opset >= 13 else _onward(step, 1)


def _layer_norm(step: Step) -> list[Fact]:
    _avoiding(step, _onward(step, -1))
    normalized = _elementwise(step)[0]
    return [normalized, *(_placed(step, _axis(normalized))[1:] if step.output_count > 1 else ())]


def _batch_first(step: Step) -> list[Fact]:
    """Ops that are defined on [N, ...], one example at a time."""
    if any(fact.axis for fact in step.inputs) or step.inputs[0].rank < 2:
        raise Coupled(_ACROSS)
    return _placed(step, _axis(step.inputs[0]))


def _single_output(apply: Callable[[Step], list[Fact]]) -> Callable[[Step], list[Fact]]:
    """For ops whose further outputs span the batch: training statistics, flat indexes."""

    def checked(step: Step) -> list[Fact]:
        if step.output_count > 1 or step.attribute("training_mode"):
            raise Coupled(_ACROSS)
        return apply(step)

    return checked


def _batch_first_of_rank(*ranks: int) -> Callable[[Step], list[Fact]]:
    """The same, for ops whose output shapes ONNX does not always infer."""

    def apply(step: Step) -> list[Fact]:
        if step.output_count > len(ranks):
            raise Coupled("has outputs that no rule covers")
        step.inferred[:] = [
            replace(fact, shape=fact.shape or tuple(Size.unknown() for _ in range(rank)))
            for fact, rank in zip(step.inferred, ranks, strict=False)
        ]
        return _batch_first(step)

    return apply


def _reduce(step: Step) -> list[Fact]:
    data = step.inputs[0]
    if step.node.op_type.startswith("Arg"):
        axes = step.axes(step.attribute("axis", 0))
    else:
        axes = step.axes(step.argument("axes", 1, []))
    if not axes and not step.attribute("noop_with_empty_axes"):
        raise Coupled(_ACROSS)
    _avoiding(step, axes)
    shape = [ONE if axis in axes else size for axis, size in enumerate(data.sizes)]
    keep = step.attribute("keepdims", 1)
    return _reshaped(step, [size for axis, size in enumerate(shape) if keep or axis not in axes])


def _matmul(step: Step) -> list[Fact]:
    a, b = (list(fact.sizes) for fact in step.inputs[:2])
    if a[-1].has_rows or b[-2 if len(b) > 1 else 0].has_rows:
        raise Coupled("sums over rows")
    kept = a[-2:-1] + (b[-1:] if len(b) > 1 else [])
    return _reshaped(step, [*_broadcast([a[:-2], b[:-2]]), *kept])


def _gemm(step: Step) -> list[Fact]:
    a, b, *bias = (fact.sizes for fact in step.inputs)
    rows, inner = a[::-1] if step.attribute("transA") else a
    depth, columns = b[::-1] if step.attribute("transB") else b
    if inner.has_rows or depth.has_rows:
        raise Coupled("sums over rows")
    return _reshaped(step, _broadcast([(rows, columns), *bias]))


def _einsum(step: Step) -> list[Fact]:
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
    return _reshaped(step, [sizes[letter] for letter in result])


def _gather(step: Step) -> list[Fact]:
    data, indexes = step.inputs
    [axis] = step.axes(step.attribute("axis", 0))
    if data.axis == axis:
        raise Coupled("picks rows by their place in the batch")
    return _reshaped(step, data.sizes[:axis] + indexes.sizes + data.sizes[axis + 1 :])


def _gather_elements(step: Step) -> list[Fact]:
    data, indexes = step.inputs
    if _avoiding(step, step.axes(step.attribute("axis", 0))) != indexes.axis:
        raise Coupled(_ACROSS)
    return _reshaped(step, indexes.sizes[: data.rank])


def _extract_features(step: Step) -> list[Fact]:
    data, indexes = step.inputs
    if data.axis == data.rank - 1:
        raise Coupled("picks rows by their place in the batch")
    [picked] = _reshaped(step, [*(data.sizes[:-1] or [ONE]), product(indexes.sizes)])
    return [replace(picked, outer=product(indexes.sizes[: indexes.axis or 0]) * picked.outer)]


def _one_hot(step: Step) -> list[Fact]:
    indexes = step.inputs[0]
    [axis] = step.axes(step.attribute("axis", -1), indexes.rank + 1)
    return _placed(step, _axis(indexes) + (axis <= _axis(indexes)), rank=indexes.rank + 1)


def _concat(step: Step) -> list[Fact]:
    axis = _avoiding(step, step.axes(step.attribute("axis")))
    if any(fact.axis != axis for fact in step.inputs):
        raise Coupled("lines the rows up with another dimension")
    return _placed(step, axis)


def _transpose(step: Step) -> list[Fact]:
    data = step.inputs[0]
    order = step.attribute("perm", range(data.rank)[::-1])
    return _reshaped(step, [data.sizes[axis] for axis in order])


def _squeeze(step: Step) -> list[Fact]:
    axes = step.axes(step.argument("axes", 1, []))
    if not axes:
        raise Coupled("drops the row axis whenever there is one row")
    return _reshaped(step, [s for axis, s in enumerate(step.inputs[0].sizes) if axis not in axes])


def _unsqueeze(step: Step) -> list[Fact]:
    shape, axes = list(step.inputs[0].sizes), step.argument("axes", 1)
    for axis in sorted(step.axes(axes, len(shape) + len(axes))):
        shape.insert(axis, ONE)
    return _reshaped(step, shape)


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
            shape[axis] = inferred[axis] if inferred else Size.unknown()
        elif (
            step.argument("starts", 1)[index] != 0
            or step.argument("ends", 2)[index] < _TO_THE_END
            or step.argument("steps", 4, [1] * count)[index] != 1
        ):
            raise Coupled("picks rows by their place in the batch")
    return shape


def _padded_axes(step: Step) -> list[int]:
    pads = step.argument("pads", 1)
    axes = step.axes(step.argument("axes", 3, range(len(pads) // 2)))
    return [axis for index, axis in enumerate(axes) if any(pads[index :: len(axes)])]


def _resize(step: Step) -> list[Fact]:
    data = step.inputs[0]
    axes = step.axes(step.attribute("axes", range(data.rank)))
    if step.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize":
        raise Coupled("may crop across rows")
    if (sizes := step.input(3)) is None:
        scales = step.argument("scales", 1 if step.opset < 11 else 2)
        changed = [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1]
        return _placed(step, _avoiding(step, changed), rank=data.rank)
    if sizes.values is None or step.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise Coupled("computes its sizes as it runs")
    wanted = dict(zip(axes, sizes.values, strict=True))
    shape = [wanted.get(axis, size) for axis, size in enumerate(data.sizes)]
    if shape[_axis(data)] != _span(data):
        raise Coupled(_ACROSS)
    return _reshaped(step, shape)


def _quantize(step: Step) -> list[Fact]:
    per_axis = product(step.inputs[1].sizes) != ONE
    if step.attribute("block_size"):
        raise Coupled("scales blocks that may span rows")
    _avoiding(step, step.axes(step.attribute("axis", 1)) if per_axis else ())
    return _reshaped(step, step.inputs[0].sizes)


def _recurrent(step: Step) -> list[Fact]:
    if step.attribute("layout"):
        raise Coupled("uses a layout that no rule covers")
    # The sequence, its lengths and the initial states. The other inputs are weights.
    expected = {0: 1, 4: 0, 5: 1, 6: 1}
    for position in range(len(step.node.input)):
        if (fact := step.input(position)) and fact.axis != expected.get(position):
            raise Coupled("runs along the rows as if they were time")
    axes = [axis for axis, name in zip((2, 1, 1), step.node.output, strict=False) if name]
    return _placed(step, *axes)


def _rules(names: str, apply: Callable[[Step], list[Fact]], data: int | None) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(apply, data))


def _same_shape(step: Step) -> list[Fact]:
    return _reshaped(step, step.inputs[0].sizes)


RULES: dict[str, Rule] = {
    **_rules(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
        Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
        Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""",
        _elementwise,
        None,
    ),
    **_rules("Dropout ai.onnx.ml:Binarizer ai.onnx.ml:LabelEncoder", _same_shape, 1),
    **_rules("ai.onnx.ml:CategoryMapper", _same_shape, 1),
    **_rules("Softmax LogSoftmax Hardmax", _along(_softmax_axes), 1),
    **_rules("LpNormalization TopK", _axis_attribute(-1), 1),
    **_rules("Split", _axis_attribute(0), 1),
    **_rules("CumSum", _along(lambda step: step.axes(step.argument("axis", 1))), 1),
    **_rules("Trilu", _along(lambda step: step.axes([-2, -1])), 1),
    **_rules("Pad", _along(_padded_axes), 1),
    **_rules(
        "MeanVarianceNormalization",
        _along(lambda step: step.axes(step.attribute("axes", [0, 2, 3]))),
        1,
    ),
    **_rules("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_norm, 1),
    **_rules(
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
        _reduce,
        1,
    ),
    **_rules(
        """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool InstanceNormalization LpPool LRN QLinearConv SpaceToDepth""",
        _batch_first,
        1,
    ),
    **_rules("GroupNormalization", lambda step: _batch_first_of_rank(step.inputs[0].rank)(step), 1),
    **_rules("BatchNormalization MaxPool", _single_output(_batch_first), 1),
    **_rules("GridSample", _batch_first, 2),
    **_rules("Attention", _single_output(_batch_first), 4),
    **_rules("MatMul MatMulInteger", _matmul, 2),
    **_rules("Gemm", _gemm, None),
    **_rules("Einsum", _einsum, None),
    **_rules("Gather", _gather, 2),
    **_rules("GatherElements", _gather_elements, 2),
    **_rules("OneHot", _one_hot, 1),
    **_rules("Concat", _concat, None),
    **_rules("Transpose", _transpose, 1),
    **_rules("Squeeze", _squeeze, 1),
    **_rules("Unsqueeze", _unsqueeze, 1),
    **_rules("Slice", lambda step: _reshaped(step, sliced_shape(step)), 1),
    **_rules("Resize Upsample", _resize, 1),
    **_rules("QuantizeLinear DequantizeLinear", _quantize, 1),
    **_rules("LSTM GRU RNN", _recurrent, None),
    **_rules("ai.onnx.ml:ArrayFeatureExtractor", _extract_features, 2),
    **_rules("ai.onnx.ml:OneHotEncoder", lambda step: _placed(step, _axis(step.inputs[0])), 1),
    **_rules(
        "ai.onnx.ml:LinearClassifier ai.onnx.ml:SVMClassifier ai.onnx.ml:TreeEnsembleClassifier",
        _batch_first_of_rank(1, 2),
        1,
    ),
    **_rules(
        """ai.onnx.ml:LinearRegressor ai.onnx.ml:SVMRegressor ai.onnx.ml:TreeEnsemble
        ai.onnx.ml:TreeEnsembleRegressor TfIdfVectorizer""",
        _batch_first_of_rank(2),
        1,
    ),
    **_rules(
        "ai.onnx.ml:Imputer ai.onnx.ml:Normalizer ai.onnx.ml:Scaler",
        _along(lambda step: range(min(1, step.inputs[0].rank - 1), step.inputs[0].rank)),
        1,
    ),
    # What ONNX Runtime's own tools leave in the transformers that they have optimized.
    **_rules(
        "com.microsoft:Gelu com.microsoft:BiasGelu com.microsoft:FastGelu com.microsoft:QuickGelu",
        _elementwise,
        None,
    ),
    **_rules(
        "com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization",
        _single_output(_layer_norm),
        2,
    ),
    **_rules(
        "com.microsoft:Attention com.microsoft:MultiHeadAttention", _batch_first_of_rank(3), None
    ),
}
