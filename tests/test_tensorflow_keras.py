"""Keras and TensorFlow Lite files."""

import json

import numpy as np
import pytest

from tests.conversions import is_compiled
from tests.networks import assert_close, floats
from tests.tensorflow_models import keras_file, tf

h5py, keras, tf_keras = map(pytest.importorskip, ("h5py", "keras", "tf_keras"))
layers = keras.layers

# Both are Keras's own, from when it saves.
pytestmark = [
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
    pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept a copy keyword"),
]


def one_layer(layer, **input_options):
    x = keras.Input(**({"shape": (3,)} | input_options), name="x")
    return keras.Model(x, layer(x))


def test_a_sequential_takes_any_batch_and_serves_an_inner_layer(server, tmp_path):
    hidden = layers.Dense(4, "gelu", name="hidden")
    model = keras.Sequential([hidden, layers.BatchNormalization(), layers.Dense(2, name="score")])
    model(floats(7, 3))
    served = server.serve(keras_file(model, tmp_path / "m.keras"), output=["hidden", "score"])
    assert served.status["format"] == "keras"
    assert is_compiled(served)
    assert served.engine["batching"]
    x = floats(2, 3)
    expected = {"hidden": hidden(x).numpy(), "score": model(x).numpy()}
    assert_close(served.infer({served.metadata()["inputs"][0]["name"]: x}), expected)


def test_keys_name_the_tensors_and_dropout_is_off(server, tmp_path):
    a, b, unread = (keras.Input((3,), name=name) for name in ("a", "b", "unread"))
    dropped = layers.Dropout(0.5)(a, training=True)
    model = keras.Model(
        {"b": b, "a": a, "unread": unread}, {"gap": dropped - b, "echo": unread + 0}
    )
    served = server.serve(keras_file(model, tmp_path / "m.keras"), output="gap")
    assert is_compiled(served)
    x = floats(2, 3)
    assert_close(served.infer({"a": x * 3, "b": x}), {"gap": x * 2})


def test_a_vocabulary_travels_in_the_file(server, tmp_path):
    lookup = layers.StringLookup(vocabulary=["clay", "kiln"], name="id")
    served = server.serve(keras_file(one_layer(lookup, dtype="string"), tmp_path / "m.keras"))
    assert served.infer({"x": [["kiln", "glaze", "clay"]]})["id"].tolist() == [[2, 0, 1]]


def test_keras_2_with_tensorflow_ops_as_layers(server, tmp_path):
    x = tf_keras.Input((6, 6, 2), name="x")
    y = tf.nn.relu6(tf_keras.layers.DepthwiseConv2D(3)(x) + 3.0)[:, 1:]
    y = tf.reshape(tf.concat([y, tf.reduce_mean(y, 1, True)], 1), [tf.shape(x)[0], 32])
    model = tf_keras.Model(x, tf_keras.layers.Dense(2, name="y")(y))
    served = server.serve(keras_file(model, tmp_path / "m.h5"))
    assert is_compiled(served)
    images = floats(2, 6, 6, 2)
    assert_close(served.infer({"x": images}), {"y": model(images).numpy()})


class Doubler(layers.Layer):
    def call(self, x):
        return x * 2


@pytest.mark.parametrize(
    ("build", "code", "mention"),
    [
        (lambda: one_layer(layers.Lambda(lambda x: x, name="mine")), "unsafe_model", "'mine'"),
        (lambda: one_layer(Doubler()), "unsupported_op", "'Doubler'"),
        (
            lambda: one_layer(
                layers.GRU(2, stateful=True, name="memo"), shape=(4, 3), batch_size=1
            ),
            "stateful_model",
            "'memo/",
        ),
    ],
    ids=["lambda", "custom layer", "stateful"],
)
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_models_that_are_refused(server, tmp_path, build, code, mention):
    found, message = server.refusal(keras_file(build(), tmp_path / "m.keras"))
    assert found == code
    assert mention in message


def name_a_function(file):
    config = json.loads(file.attrs["model_config"])
    function = {"class_name": "function", "module": "os", "config": "getcwd"}
    config["config"]["layers"][1]["config"]["activation"] = function
    file.attrs["model_config"] = json.dumps(config)


def link_outside(file):
    file["model_weights/more"] = h5py.ExternalLink("other.h5", "/")


def drop_the_model(file):
    del file.attrs["model_config"]


@pytest.mark.parametrize(
    ("edit", "code", "mention"),
    [
        (name_a_function, "unsafe_model", "runs Python code"),
        (link_outside, "unsafe_model", "'model_weights/more'"),
        (drop_the_model, "unknown_format", "save_weights"),
    ],
)
def test_hdf5_files_that_are_refused(server, tmp_path, edit, code, mention):
    path = tmp_path / "m.h5"
    one_layer(layers.Dense(2)).save(path)
    with h5py.File(path, "r+") as file:
        edit(file)
    found, message = server.refusal(path.read_bytes())
    assert found == code
    assert mention in message


def lite(function, *optimizations):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([None, 64]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
    converter.optimizations = optimizations
    return converter.convert()


@pytest.mark.filterwarnings(r"ignore:\s*Warning. tf.lite.Interpreter is deprecated")
def test_a_quantized_lite_model_runs_on_its_own_kernels(server):
    weight = floats(64, 32)
    model = lite(lambda x: {"y": x @ weight}, tf.lite.Optimize.DEFAULT)
    served = server.serve(model)
    assert (served.engine["runtime"], served.engine["precision"]) == ("tensorflow", "int8")
    own = tf.lite.Interpreter(model_content=model).get_signature_runner()
    for x in (floats(3, 64), floats(1, 64)):
        assert_close(served.infer({"x": x}), own(x=x))
    assert server.refusal(model[: len(model) // 2])[0] == "invalid_model"


def test_a_lite_model_with_state(server):
    total = tf.Variable(np.float32(0), name="total")
    root = tf.Module()
    root.total = total
    add = tf.function(total.assign_add, autograph=False).get_concrete_function(tf.TensorSpec([]))
    code, message = server.refusal(
        tf.lite.TFLiteConverter.from_concrete_functions([add], root).convert()
    )
    assert code == "stateful_model"
    assert "'total'" in message
