"""A SavedModel's further signatures, and those calls of TensorFlow Serving that need one."""

import json

import numpy as np
import tensorflow as tf

from tensorkiln.client import Client
from tensorkiln.protocols.codec import Contract
from tensorkiln.protocols.tfserving.examples import ClassifyCodec
from tensorkiln.tensors import Signature, TensorSpec
from tests.data import CORPUS, needs_data
from tests.networks import npz
from tests.tensorflow_models import saved_model, zipped
from tests.test_tfserving import b64


def test_every_signature_that_can_be_served_is_and_the_others_say_why(server, tmp_path):
    root, vector = tf.Module(), tf.TensorSpec([None], tf.float32)
    root.factor = tf.Variable(3.0)
    content = saved_model(
        tmp_path / "model",
        root,
        serving_default=(lambda x: {"y": x * root.factor}, vector),
        shift=(lambda z: {"sum": z + root.factor}, vector),
        complex=(lambda x: {"y": tf.complex(x, x)}, vector),
    )
    blobs = set((server.data_dir / "blobs").iterdir())
    served = server.serve(content)
    refused, shift = served.status["other_signatures"]
    assert (shift["name"], shift["state"], shift["verification"]["error"]) == ("shift", "ready", 0)
    assert (refused["state"], refused["error"]["code"]) == ("failed", "unsupported_op")

    def infer(signature, name):
        tensor = {"name": name, "datatype": "FP32", "shape": [1], "data": [2]}
        body = {"inputs": [tensor], "parameters": {"signature": signature}}
        return server.http.post(f"{served.path}/infer", json=body).json()

    assert served.infer({"x": np.float32([2])})["y"] == [6]
    assert infer("serving_default", "x")["outputs"][0]["data"] == [6]
    assert infer("shift", "z")["outputs"][0]["data"] == [5]
    assert "cannot carry" in infer("complex", "x")["error"]
    assert "'serving_default', 'shift'" in infer("other", "x")["error"]
    with Client(server.url) as client:
        assert client.infer(served.name, [2], signature="shift")["sum"] == [5]
    body = {"signature_name": "shift", "instances": [2]}
    path = f"/v1/models/{served.name}"
    assert server.http.post(f"{path}:predict", json=body).json() == {"predictions": [5]}
    definitions = server.http.get(f"{path}/metadata").json()["metadata"]["signature_def"]
    assert definitions["signature_def"].keys() == {"serving_default", "shift"}

    again = server.serve(content)
    assert again.engine["cached"] and again.status["other_signatures"][1]["state"] == "ready"
    for each in (served, again):
        server.http.delete(each.path)
    assert set((server.data_dir / "blobs").iterdir()) <= blobs


def curl(server, path, body):
    """As `curl -d` sends it."""
    kind = {"Content-Type": "application/x-www-form-urlencoded"}
    return server.http.post(f"/v1/models/{path}", content=body, headers=kind)


@needs_data
def test_the_calls_of_its_rest_guide(server):
    folder = CORPUS / "tf-serving/servables/tensorflow/testdata/saved_model_half_plus_three"
    server.serve(zipped(folder), "half_plus_three")
    assert server.http.get("/v1/models/half_plus_three").json() == {
        "model_version_status": [
            {
                "version": "1",
                "state": "AVAILABLE",
                "status": {"error_code": "OK", "error_message": ""},
            }
        ]
    }
    response = curl(server, "half_plus_three:predict", '{"instances": [1.0,2.0,5.0]}')
    assert response.json() == {"predictions": [3.5, 4.0, 5.5]}
    body = '{"signature_name": "tensorflow/serving/regress", "examples": [{"x": 1.0}, {"x": 2.0}]}'
    assert curl(server, "half_plus_three:regress", body).json() == {"results": [3.5, 4.0]}
    response = curl(server, "half:predict", '{"instances": [1.0,5.0]}')
    assert (response.status_code, "'half'" in response.json()["error"]) == (404, True)


def test_examples_are_what_tensorflow_reads_and_classes_come_with_their_scores():
    specs = [TensorSpec(name=name, datatype="BYTES", shape=(-1,)) for name in ("inputs", "classes")]
    signature = Signature(inputs=specs[:1], outputs=specs[1:])
    codec = ClassifyCodec(
        Contract("m", "1", signature, "serving_default", "tensorflow", False, 999)
    )
    body = {"context": {"ids": [1, True]}, "examples": [{"x": [1, 2.5], "image": b64(b"\xff")}]}
    request = codec.decode((json.dumps(body).encode(), None))
    features = tf.train.Example.FromString(request.inputs["inputs"][0]).features.feature
    assert features["ids"].int64_list.value == [1, 1]
    assert features["x"].float_list.value == [1, 2.5]
    assert features["image"].bytes_list.value == [b"\xff"]
    outputs = {"classes": np.array([["a", "b"]], object), "scores": np.float32([[0.75, 0.25]])}
    assert codec.encode(outputs, request.form)[0] == b'{"results":[[["a",0.75],["b",0.25]]]}'


def test_bytes_that_are_not_text_reach_tensorflow_and_come_back(server, tmp_path):
    def invert(image_bytes):
        pixels = tf.io.decode_png(image_bytes[0])
        return {"png": tf.io.encode_png(255 - pixels)[None]}

    spec = tf.TensorSpec([1], tf.string, "image_bytes")
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    png, inverse = (tf.io.encode_png(each).numpy() for each in (pixels, 255 - pixels))
    saved = saved_model(tmp_path / "m", tf.Module(), serving_default=(invert, spec))
    served = server.serve(files={"model": saved, "samples": npz(image_bytes=[png])})
    assert served.report["verification"]["inputs"] == "samples"
    response = curl(server, f"{served.name}:predict", json.dumps({"instances": [b64(png)]}))
    assert response.json() == {"predictions": [b64(inverse)]}
    assert served.post({"image_bytes": np.array([png], object)}).content.endswith(inverse)
    with Client(server.url) as client:
        assert client.infer(served.name, [png])["png"].tolist() == [inverse]
