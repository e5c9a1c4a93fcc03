"""The further signatures of a SavedModel."""

import numpy as np
import tensorflow as tf

from tensorkiln.client import Client
from tests.tensorflow_models import saved_model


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
