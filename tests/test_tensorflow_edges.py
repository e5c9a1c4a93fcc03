"""Where tf2onnx changes a model's meaning for inputs unlike the usual ones."""

import numpy as np

from tests.conversions import ODD_VALUES, is_compiled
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
    assert is_compiled(served), served.engine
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


def test_nan_values_near_zero_and_the_mean_of_nothing(server, tmp_path):
    def function(x, none):
        ops = (tf.reduce_max, tf.reduce_min, tf.argmax, tf.argmin)
        reduced = {f"reduced{index}": op(x, 1) for index, op in enumerate(ops)}
        small = {"log1p": tf.math.log1p(x), "expm1": tf.math.expm1(x)}
        return reduced | small | {"mean": tf.reduce_mean(none, 1)}

    specs = tf.TensorSpec([None, 4]), tf.TensorSpec([None, None])
    served = server.serve(saved_model(tmp_path, tf.Module(), serving_default=(function, *specs)))
    assert is_compiled(served)
    assert served.engine["batching"], served.engine["batching_reason"]
    inputs = {"x": ODD_VALUES, "none": np.zeros([len(ODD_VALUES), 0], np.float32)}
    outputs = served.infer(inputs)
    for name, wanted in function(*map(tf.constant, inputs.values())).items():
        np.testing.assert_allclose(outputs[name], wanted, rtol=1e-5, err_msg=name)
