"""Where tf2onnx changes a model's meaning for inputs unlike the usual ones."""

import numpy as np

from tests.networks import assert_close
from tests.tensorflow_models import keras_file, saved_model, tf


def test_nan_on_the_unchosen_side_and_wide_integers(server, tmp_path):
    def function(x, stamps):
        tf.debugging.assert_greater(tf.shape(x)[0], 0)
        return {
            "finite": tf.where(tf.math.is_finite(x), x, 0.0),
            "later": stamps > 1_700_000_000,
            "latest": tf.maximum(stamps, 5),
        }

    specs = tf.TensorSpec([None]), tf.TensorSpec([None], tf.int64)
    served = server.serve(saved_model(tmp_path, tf.Module(), serving_default=(function, *specs)))
    assert served.engine["runtime"] in ("onnxruntime", "openvino"), served.engine
    inputs = {"x": np.float32([np.nan, 2]), "stamps": np.int64([1_700_000_001, 2**31 + 5] * 4)}
    expected = function(*map(tf.constant, inputs.values()))
    outputs = served.infer(inputs)
    assert_close(outputs, {name: expected[name].numpy() for name in outputs})


def test_an_assertion_on_values_keeps_holding(server, tmp_path):
    def root(x):
        tf.debugging.assert_non_negative(x)
        return {"y": tf.sqrt(x)}

    signature = (root, tf.TensorSpec([None]))
    served = server.serve(saved_model(tmp_path, tf.Module(), serving_default=signature))
    assert served.infer({"x": np.float32([4])})["y"] == [2]
    assert served.post({"x": np.float32([-1])}).status_code == 400


def test_a_masked_bidirectional_lstm_on_padded_input(server, tmp_path):
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    ids = keras.Input([None], dtype="int32", name="ids")
    words = keras.layers.Embedding(20, 4, mask_zero=True)(ids)
    model = keras.Model(ids, keras.layers.Bidirectional(keras.layers.LSTM(3), name="y")(words))
    served, padded = (
        server.serve(keras_file(model, tmp_path / "m.keras")),
        np.int32([[5, 9, 3, 0, 0]]),
    )
    assert_close(served.infer({"ids": padded}), {"y": model(padded).numpy()})
    assert served.post({"ids": -padded}).status_code == 400
