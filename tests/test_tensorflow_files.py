"""TensorFlow and Keras files made elsewhere."""

import numpy as np
import pytest

from tests.conversions import is_compiled
from tests.data import CORPUS, DATA, needs_data
from tests.networks import assert_close, floats
from tests.tensorflow_models import zipped

pytestmark = needs_data

SERVING = CORPUS / "tf-serving/servables/tensorflow/testdata"


@pytest.mark.parametrize(
    "case",
    [
        *("frozen_conv", "tf1_savedmodel", "tf2_lookup", "tf2_stringops", "tflite_cnn"),
        *(
            "keras_attention",
            "h5_lstm",
            "kexport_cnn",
            "ksaved_mlp_adam",
            "k2h5_lstm",
            "k2saved_mlp",
        ),
    ],
)
def test_recorded_outputs(server, case):
    folder = DATA / "cases" / case
    [model] = folder.glob("model.*")
    served = server.serve(model.read_bytes())
    assert (served.engine["runtime"] == "tensorflow") == (case == "tf2_stringops")
    with np.load(folder / "inputs.npz") as inputs, np.load(folder / "outputs.npz") as outputs:
        assert_close(served.infer(dict(inputs)), dict(sorted(outputs.items())))


def test_a_signature_whose_input_lies_within_the_graph(server):
    model = zipped(SERVING / "saved_model_half_plus_two_2_versions")
    served = server.serve(model, signature="regress_x2_to_y3")
    x = floats(3, 1)
    assert_close(served.infer({"inputs": x}), {"outputs": x / 2 + 3})


def test_the_counter_is_stateful(server):
    code, message = server.refusal(zipped(SERVING / "saved_model_counter"))
    assert code == "stateful_model"
    assert "'counter'" in message


def test_an_old_graph_with_no_shapes_and_dropout_left_in(server):
    served = server.serve((CORPUS / "tf2onnx/gru/frozen.pb").read_bytes())
    assert is_compiled(served)
    x = floats(2, 784)
    kept, halved = (served.infer({"X": x, "keep_prob": np.float32(p)}) for p in (1, 0.5))
    assert_close(halved, kept)
