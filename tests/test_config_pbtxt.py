"""Triton's configuration as people write it, and its fit to a model's tensors."""

import numpy as np
import pytest

from tensorkiln.errors import InferenceFailed, InvalidModel
from tensorkiln.facade import Binding, Facade, Port, own_names
from tensorkiln.repository.config import Config
from tensorkiln.tensors import Signature, TensorSpec

PLAIN = 'max_batch_size: 8\ninput [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] } ]\n'
FACADE = Facade(inputs=(Port(name="x", datatype="FP32", shape=(-1, -1, 3)),), max_batch_size=8)


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "config.pbtxt").write_bytes(text.encode() if isinstance(text, str) else text)
        return Config(tmp_path)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "  # a note\r\n"),
        "input: { dims: -1, dims: 3; name: 'x', data_type: TYPE_FP32, }, max_batch_size:8",
        'max_batch_size: 8 input < name: "" "x" data_type: TYPE_FP32 dims: [-1,3] > output [ ]',
        PLAIN + "dynamic_batching { } version_policy: { all { } } instance_group [ { count: 0 } ]",
    ],
)
def test_the_same_configuration_in_other_spellings(read, text):
    config = read(text)
    assert (config.facade, config.notes, config.most_versions) == (FACADE, [], None)


def test_the_json_that_triton_gives_is_taken_back(tmp_path):
    tensor = {"name": "x", "data_type": "TYPE_FP32", "dims": ["-1", 3], "format": "FORMAT_NONE"}
    document = {
        "maxBatchSize": 8,
        "input": [tensor | {"is_shape_tensor": False}],
        "parameters": {"TF_SIGNATURE_DEF": {"string_value": "other"}},
        "model_warmup": [],
    }
    config = Config(tmp_path, document)
    assert (config.facade, config.notes) == (FACADE, [])
    assert config.options("model.savedmodel").signature == "other"


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("\ufeffcat \r\nsea lion\t\r\n\r\n\r\n", ("cat", "sea lion")),
        ("a\n\n b\n \n", ("a", "", " b", " ")),
        ("\n", None),
    ],
)
def test_labels_as_editors_leave_them(read, tmp_path, text, labels):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    config = read('output { name: "y" label_filename: "labels.txt" }')
    assert (config.facade.outputs[0].labels, bool(config.notes)) == (labels, labels is None)


def test_every_setting_without_effect_is_named(read):
    [note] = read(
        """max_batchsize: 8
        optimization { graph { level: -1 } }
        input { name: "x" allow_ragged_batch: true }
        instance_group [ { count: 2 kind: KIND_GPU gpus: [ 0, 1 ] } ]
        parameters: { key: "INFERENCE_MODE" value: { string_value: "true" } }"""
    ).notes
    named = "max_batchsize optimization input.allow_ragged_batch instance_group.count gpus"
    assert all(word in note for word in (*named.split(), "kind", "INFERENCE_MODE"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('input [ { name: "x" ', 'Expected "}"'),
        ("name: “m”", "at 1:7"),
        ("max_batch_size = 8", "Expected a value"),
        ("max_batch_size: 8 max_batch_size: 4", "max_batch_size is given 2 times"),
        ("max_batch_size: eight", "max_batch_size: Input should be a valid integer"),
        ("input { dims: 1 }", "input.0.name"),
        ('input { name: "x" data_type: TYPE_FLOAT }', "not a data_type"),
        ('input { name: "x" dims: 6 reshape { shape: [ 2, 2 ] } }', "do not reshape"),
        ('input { name: "x" } input { name: "x" }', "twice"),
        ('platform: "tensorrt_plan"', "'tensorrt_plan' is not supported"),
        ("a {" * 1000, "too deeply"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(read, text, words):
    with pytest.raises(InvalidModel, match=r"^config\.pbtxt: ") as refusal:
        read(text)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["b", "a"], ["b", "a"]),
        (["IN__1", "other__0"], ["b", "a"]),
        (["second", "first"], ["a", "b"]),
        (["IN__0", "IN__2"], None),
        (["IN__0", "other__0"], None),
    ],
)
def test_torchscript_names(names, expected):
    assert own_names(names, ["a", "b"], by_position=True) == expected


def bind(facade):
    x, y = (TensorSpec(name=name, datatype="FP32", shape=(-1, 2, -1)) for name in "xy")
    return Binding(facade, Signature(inputs=(x,), outputs=(y,)), by_position=False)


@pytest.mark.parametrize(
    ("shape", "fits"), [((4, 2, 3), True), ((5, 2, 3), False), ((1, 2, 1), False)]
)
def test_only_inputs_that_a_client_may_send_are_offered(shape, fits):
    binding = bind(Facade(inputs=(Port(name="x", shape=(-1, 2, 3)),), max_batch_size=4))
    assert (binding.as_sent({"x": np.ones(shape)}) is not None) == fits


def test_free_sizes_carry_over_a_reshape():
    shapes = {"shape": (-1, -1, 1, 2), "reshape": (-1, 2, -1)}
    binding = bind(Facade(inputs=(Port(name="x", **shapes),), outputs=(Port(name="y", **shapes),)))
    assert binding.inward({"x": np.ones((3, 5, 1, 2))})["x"].shape == (3, 2, 5)
    assert binding.outward({"y": np.ones((3, 2, 5))})["y"].shape == (3, 5, 1, 2)
    with pytest.raises(InferenceFailed, match="reshape"):
        binding.outward({"y": np.ones((3, 10))})


@pytest.mark.parametrize(
    "port", [Port(name="z"), Port(name="x", datatype="FP16"), Port(name="x", shape=(-1, 3, 1))]
)
def test_what_does_not_fit_the_model_is_named_and_left_out(port):
    binding = bind(Facade(inputs=(port,)))
    assert (binding.signature, len(binding.notes)) == (bind(Facade()).signature, 1)
