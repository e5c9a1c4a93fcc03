"""For each op that keeps rows apart: where the row axis goes, and what would mix it.

A rule is asked only when some input has rows. It returns the node's outputs or raises `Coupled`.
"""

from dataclasses import dataclass

import onnx

from tensorkiln.compiler.rows import computing, moving
from tensorkiln.compiler.rows.placing import (
    Apply,
    along,
    axis_attribute,
    placed,
    reshaped,
    row_axis,
    same_shape,
)
from tensorkiln.formats.onnx import walk


@dataclass(frozen=True)
class Rule:
    apply: Apply
    data_inputs: int | None = None
    """How many leading inputs may depend on a request's values. None is all."""

    def steering_inputs(self, node: onnx.NodeProto) -> list[str]:
        return [] if self.data_inputs is None else [*filter(None, node.input[self.data_inputs :])]


def _rules(names: str, apply: Apply, data: int | None) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(apply, data))


RULES: dict[str, Rule] = {
    **_rules(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
        BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
        Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
        Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor""",
        computing.elementwise,
        None,
    ),
    **_rules("Dropout ai.onnx.ml:Binarizer ai.onnx.ml:LabelEncoder", same_shape, 1),
    **_rules("ai.onnx.ml:CategoryMapper", same_shape, 1),
    **_rules("Softmax LogSoftmax Hardmax", along(computing.softmax_axes), 1),
    **_rules("LpNormalization TopK", axis_attribute(-1), 1),
    **_rules("Split", axis_attribute(0), 1),
    **_rules("CumSum", along(lambda step: step.axes(step.argument("axis", 1))), 1),
    **_rules("Trilu", along(lambda step: step.axes([-2, -1])), 1),
    **_rules("Pad", along(moving.padded_axes), 1),
    **_rules(
        "MeanVarianceNormalization",
        along(lambda step: step.axes(step.attribute("axes", [0, 2, 3]))),
        1,
    ),
    **_rules(
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization", computing.layer_norm, 1
    ),
    **_rules(
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
        computing.reduction,
        1,
    ),
    **_rules(
        """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
        GlobalMaxPool InstanceNormalization LpPool LRN QLinearConv SpaceToDepth""",
        computing.batch_first,
        1,
    ),
    **_rules(
        "GroupNormalization",
        lambda step: computing.batch_first_of_rank(step.inputs[0].rank)(step),
        1,
    ),
    **_rules("BatchNormalization", computing.single_output(computing.batch_norm), None),
    **_rules("MaxPool", computing.single_output(computing.batch_first), 1),
    **_rules("GridSample", computing.batch_first, 2),
    **_rules("Attention", computing.single_output(computing.attention), 4),
    **_rules("MatMul MatMulInteger", computing.matmul, 2),
    **_rules("Gemm", computing.gemm, None),
    **_rules("Einsum", computing.einsum, None),
    **_rules("Gather", moving.gather, 2),
    **_rules("GatherElements", moving.gather_elements, 2),
    **_rules("OneHot", moving.one_hot, 1),
    **_rules("Concat", moving.concat, None),
    **_rules("Transpose", moving.transpose, 1),
    **_rules("Squeeze", moving.squeeze, 1),
    **_rules("Unsqueeze", moving.unsqueeze, 1),
    **_rules("Slice", lambda step: reshaped(step, moving.sliced_shape(step)), 1),
    **_rules("Resize Upsample", computing.resize, 1),
    **_rules("QuantizeLinear DequantizeLinear", computing.quantize, 1),
    **_rules("LSTM GRU RNN", computing.recurrent, None),
    **_rules("ai.onnx.ml:ArrayFeatureExtractor", moving.extract_features, 2),
    **_rules("ai.onnx.ml:OneHotEncoder", lambda step: placed(step, row_axis(step.inputs[0])), 1),
    **_rules(
        "ai.onnx.ml:LinearClassifier ai.onnx.ml:SVMClassifier ai.onnx.ml:TreeEnsembleClassifier",
        computing.batch_first_of_rank(1, 2),
        1,
    ),
    **_rules(
        """ai.onnx.ml:LinearRegressor ai.onnx.ml:SVMRegressor ai.onnx.ml:TreeEnsemble
        ai.onnx.ml:TreeEnsembleRegressor TfIdfVectorizer""",
        computing.batch_first_of_rank(2),
        1,
    ),
    **_rules(
        "ai.onnx.ml:Imputer ai.onnx.ml:Normalizer ai.onnx.ml:Scaler",
        along(lambda step: range(min(1, step.inputs[0].rank - 1), step.inputs[0].rank)),
        1,
    ),
    # What ONNX Runtime's own tools leave in the transformers that they have optimized.
    **_rules(
        "com.microsoft:Gelu com.microsoft:BiasGelu com.microsoft:FastGelu com.microsoft:QuickGelu",
        computing.elementwise,
        None,
    ),
    **_rules(
        "com.microsoft:SkipLayerNormalization com.microsoft:SkipSimplifiedLayerNormalization",
        computing.single_output(computing.layer_norm),
        2,
    ),
    **_rules(
        "com.microsoft:Attention com.microsoft:MultiHeadAttention",
        computing.batch_first_of_rank(3),
        None,
    ),
}


def rule_for(node: onnx.NodeProto) -> Rule | None:
    domain = walk.domain_of(node)
    return RULES.get(f"{domain}:{node.op_type}" if domain else node.op_type)
