"""Public ONNX files, against the outputs that were recorded with them."""

import numpy as np
import onnx
import pytest

from tests.data import CORPUS, needs_data
from tests.networks import assert_close, floats, reference

pytestmark = needs_data

RECORDED = sorted(CORPUS.glob("onnx-backend/*/*/model.onnx"))
UNKNOWN_OPS = [
    *(path for path in RECORDED if "gradient" in path.parent.name),
    *CORPUS.glob("onnx-training-ops/*/model.onnx"),
    *CORPUS.glob("ort-training/*.onnx"),
    *(path for path in CORPUS.glob("ort-rs/*.onnx") if b"test.customop" in path.read_bytes()),
]
OTHERS = sorted(set(CORPUS.glob("**/*.onnx")) - {*RECORDED, *UNKNOWN_OPS})


def label(path):
    return str(path.relative_to(CORPUS))


def check_recorded(served, path, folder):
    def tensors(kind):
        files = sorted(folder.glob(f"{kind}_*.pb"))
        return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]

    graph = onnx.load(path).graph
    weights = {weight.name for weight in graph.initializer}
    names = [value.name for value in graph.input if value.name not in weights]
    outputs = served.infer(dict(zip(names, tensors("input"), strict=True)))
    assert_close(outputs, dict(zip(outputs, tensors("output"), strict=True)))


@pytest.mark.parametrize("path", [path for path in RECORDED if path not in UNKNOWN_OPS], ids=label)
def test_recorded_outputs(server, path):
    graph = onnx.load(path).graph
    if all(value.type.HasField("tensor_type") for value in graph.output):
        check_recorded(server.serve(path.read_bytes()), path, path.parent / "test_data_set_0")
    else:
        assert "cannot carry (sequence)" in server.refusal(path.read_bytes())[1]


def test_mnist(server):
    path = CORPUS / "wonnx/opt-mnist.onnx"
    served = server.serve(path.read_bytes())
    for number in range(3):
        check_recorded(served, path, CORPUS / f"onnx-go/mnist/test_data_set_{number}")


@pytest.mark.parametrize("path", sorted(UNKNOWN_OPS), ids=label)
def test_unknown_ops_are_named(server, path):
    code, message = server.refusal(path.read_bytes())
    assert code == "unsupported_op"
    assert any(node.op_type in message for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("path", OTHERS, ids=label)
def test_files_without_recorded_outputs_are_served_and_verified(server, path):
    assert server.serve(path.read_bytes()).report["verification"]["cases"] > 0


def test_voice_detector_with_branches_and_state(server):
    path = CORPUS / "silero-vad/silero_vad.onnx"
    inputs = {"input": floats(2, 576) / 8, "state": floats(2, 2, 128), "sr": np.array(16000)}
    served = server.serve(path.read_bytes())
    assert_close(served.infer(inputs), reference(path, inputs))
    assert not served.engine["batching"]
