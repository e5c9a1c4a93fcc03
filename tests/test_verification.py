"""The measure of error, and whether generated inputs are searching enough."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest

from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.compiler.trials.generate import Generator
from tensorkiln.formats.onnx.hints import hints_of
from tensorkiln.tensors import TensorSpec
from tests.networks import floats


def error(result, reference):
    return worst_difference([{"y": np.asarray(result)}], [{"y": np.asarray(reference)}]).error


@pytest.mark.parametrize(
    ("result", "reference", "expected"),
    [
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([3.0, 4.5], [3.0, 4.0], 0.5 / 4.5),
        ([1e-30], [0.0], math.inf),
        ([1.0, np.nan, -np.inf], [1.0, np.nan, -np.inf], 0),
        ([np.nan], [1.0], math.inf),
        ([1.0], [np.nan], math.inf),
        ([np.inf], [-np.inf], math.inf),
        ([-1e9, 2.0], [-1e9, 1.0], 1),
        ([0.0, 1.0], [-1e9, 1.0], math.inf),
        ([2**60 + 1], [2**60], math.inf),
        ([[1.0]], [1.0], math.inf),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
    ],
)
def test_error(result, reference, expected):
    assert error(result, reference) == pytest.approx(expected)


@pytest.mark.parametrize("axis", [1, 2])
def test_boxes_do_not_hide_an_error_in_the_scores(axis):
    detections = np.abs(floats(2, 50, 5)) * np.float32([600, 600, 90, 90, 0.3])
    wrong = detections * np.float32([1, 1, 1, 1, 1.01])
    assert error(wrong.swapaxes(2, axis), detections.swapaxes(2, axis)) > 5e-3


def test_rounding_in_a_column_that_is_small_by_chance_passes():
    features = np.maximum(floats(6, 2048) * 4 - 6, 0)
    assert error(features + np.float32(4e-6) * (features > 0), features) < 1e-5


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_generated_masks_expose_the_fusion_that_is_wrong_on_left_padding(minilm):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    options.use_raw_attention_mask(False)
    fused = optimize_by_fusion(onnx.load(minilm), "bert", 12, 384, options).model
    sessions = [
        onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        for source in (fused.SerializeToString(), minilm)
    ]
    specs = [
        TensorSpec(name=i.name, datatype="INT64", shape=(-1, -1)) for i in sessions[1].get_inputs()
    ]
    generator = Generator(specs, hints_of(onnx.load(minilm)))

    def error_on(kind):
        inputs = generator.fill(next(generator.layouts(3, 13)), kind)
        return error(*(session.run(None, inputs)[0] for session in sessions))

    assert max(error_on("ones"), error_on("right padding")) < 1e-4
    assert min(error_on("left padding"), error_on("holes")) > 0.1
