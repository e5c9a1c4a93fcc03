"""A real server on a folder in the layouts of Triton and TensorFlow Serving."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

from tests.data import CORPUS, needs_data
from tests.folders import write
from tests.networks import model, scale
from tests.server import Server, wait_for
from tests.torch_models import own_warnings, scripted

pytestmark = own_warnings

ONE = {"x": np.float32([1])}

RESHAPED = """
# The model takes and gives one number a row.
name: "reshaped"  backend: "onnxruntime"  max_batch_size: 4
default_model_filename: "tripler.onnx"
input [ { name: "x", data_type: TYPE_FP32, dims: [ 1 ], reshape: { shape: [ ] } } ]
output { name: "y" data_type: TYPE_FP32 dims: 1 reshape { } }
dynamic_batching { max_queue_delay_microseconds: 100 }
response_cache { enable: true }
"""
LABELLED = """
output [ { name: "scores" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" } ]
"""
SCRIPT = """
platform: "pytorch_libtorch"
max_batch_size: 8
input [
  { name: "INPUT__1" data_type: TYPE_INT32 dims: [ 2 ] },
  { name: "INPUT__0" data_type: TYPE_INT32 dims: [ 2 ] }
]
output [
  { name: "OUTPUT__1" data_type: TYPE_INT32 dims: [ 2 ] },
  { name: "OUTPUT__0" data_type: TYPE_INT32 dims: [ 2 ] }
]
"""


class AddSub(torch.nn.Module):
    def forward(self, left, right):
        return left + right, left - right


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    two = "(float[3] x) => (float[3] scores, float[3] other) { scores = Neg(x) other = Abs(x) }"
    files = {
        "loose.onnx": scale(1),
        "numbered/3/model.onnx": scale(3),
        "numbered/00000012/model.onnx": scale(12),
        "reshaped/config.pbtxt": RESHAPED,
        "reshaped/1/tripler.onnx": scale(3),
        "reshaped/1/model.onnx": scale(-1),
        "labelled/config.pbtxt": LABELLED,
        "labelled/labels.txt": "\ufeffcat\r\ndog\r\nsea lion\r\n",
        "labelled/1/model.onnx": model(two),
        "script/config.pbtxt": SCRIPT,
        "script/1/model.pt": scripted(AddSub()),
        "sequence/config.pbtxt": "sequence_batching { }",
        "sequence/1/model.onnx": scale(1),
    }
    write(root, files)
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    following = Server(tmp_path_factory.mktemp("server"), "--models", root)
    yield following
    following.stop()
    assert "Traceback" not in following.log, following.log


def test_versions_keep_their_numbers_and_new_ones_are_picked_up(server, root):
    served = server.model("numbered")
    assert served.metadata()["versions"] == ["3", "12"]
    assert [served.infer(ONE, version=each)["y"] for each in (None, 3)] == [[12], [3]]
    write(root, {"numbered/20/model.onnx": scale(20)})
    wait_for(lambda: served.infer(ONE)["y"] == [20])
    rollback = server.http.put(f"{served.path}/aliases/default", json={"weights": {"3": 1}})
    assert (rollback.status_code, served.infer(ONE)["y"]) == (200, [3])


def test_a_write_to_a_name_of_the_folder_is_a_conflict(server):
    for response in (
        server.upload(scale(2), "loose"),
        server.http.delete("/v2/models/loose"),
        server.http.delete("/v2/models/numbered/versions/12"),
    ):
        assert (response.status_code, response.json()["code"]) == (409, "conflict")
    assert server.model("loose").infer(ONE)["y"] == [1]


def test_reshape_and_max_batch_size_are_honoured_and_other_settings_named(server):
    served = server.model("reshaped")
    assert served.metadata()["inputs"][0]["shape"] == [-1, 1]
    assert served.infer({"x": np.float32([[1], [2]])})["y"].tolist() == [[3], [6]]
    assert "max_batch_size" in served.post({"x": np.ones((5, 1), np.float32)}).json()["error"]
    [note] = served.status["notes"]
    assert note.endswith("response_cache, dynamic_batching.max_queue_delay_microseconds")
    assert note in server.log


def test_a_reshape_holds_where_a_helper_process_parses_the_request(server):
    tensor = '{"name": "x", "datatype": "FP32", "shape": [2, 1], "data": [1, 2]}'
    body = f'{{"inputs": [{tensor}{" " * (5 << 20)}]}}'
    [output] = server.http.post("/v2/models/reshaped/infer", content=body).json()["outputs"]
    assert (output["shape"], output["data"]) == ([2, 1], [3, 6])


@pytest.mark.parametrize("name", ["reshaped", "script"])
def test_the_example_has_the_names_and_shapes_of_the_configuration(server, name):
    example = server.http.get(f"/v2/models/{name}/example").raise_for_status()
    reply = server.http.post(f"/v2/models/{name}/infer", content=example.content)
    assert reply.status_code == 200, reply.text


def test_labels_name_the_classes_and_only_listed_outputs_are_served(server):
    served = server.model("labelled")
    assert list(served.infer({"x": np.float32([3, 2, 1])})) == ["scores"]
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [3, 2, 1]}],
        "outputs": [{"name": "scores", "parameters": {"classification": 3}}],
    }
    classes = server.http.post(f"{served.path}/infer", json=body).json()["outputs"][0]["data"]
    assert [each.split(":")[2] for each in classes] == ["sea lion", "dog", "cat"]


def test_torchscript_tensors_go_by_their_index(server):
    inputs = {"INPUT__0": np.int32([[5, 7]]), "INPUT__1": np.int32([[1, 2]])}
    outputs = server.model("script").infer(inputs)
    assert {name: each.tolist() for name, each in outputs.items()} == {
        "OUTPUT__0": [[6, 9]],
        "OUTPUT__1": [[4, 5]],
    }


def test_a_model_that_would_answer_wrongly_is_left_out_with_the_reason(server):
    response = server.http.get("/v2/models/sequence/status")
    assert (response.status_code, "sequence_batching" in response.json()["error"]) == (404, True)


def test_unload_deletes_nothing_and_load_takes_in_new_files(server, root):
    served = server.model("labelled")
    server.http.post("/v2/repository/models/labelled/unload").raise_for_status()
    assert "unloaded" in served.post({"x": np.float32([1, 2, 3])}).json()["error"]
    assert server.http.get(f"{served.path}/versions/1/ready").status_code == 400
    server.http.post("/v2/repository/models/labelled/load").raise_for_status()
    assert served.infer({"x": np.float32([1, 2, 3])})["scores"].tolist() == [-1, -2, -3]

    write(root, {"late/7/model.onnx": scale(7)})
    server.http.post("/v2/repository/models/late/load").raise_for_status()
    write(root, {"late/7/model.onnx": scale(8)})
    response = server.http.post("/v2/repository/models/late/load")
    assert (response.status_code, "files have changed" in response.json()["error"]) == (409, True)
    assert server.model("late").infer(ONE)["y"] == [7]


def test_inline_files_make_versions_of_the_api(server):
    def load(name, path, factor, **config):
        content = base64.b64encode(scale(factor).SerializeToString()).decode()
        body = {"parameters": {"config": json.dumps(config), f"file:{path}": content}}
        return server.http.post(f"/v2/repository/models/{name}/load", json=body)

    assert load("inline", "5/model.onnx", 2, backend="onnxruntime").status_code == 200
    assert load("inline", "5/model.onnx", 3, responseCache={"enable": True}).status_code == 200
    served = server.model("inline")
    assert (served.metadata()["versions"], served.infer(ONE)["y"]) == (["5", "6"], [3])
    assert "response_cache" in served.status["notes"][0]
    assert load("loose", "2/model.onnx", 2).status_code == 409
    assert "leads out" in load("inline", "../1/model.onnx", 2).json()["error"]
    labels = [{"name": "y", "label_filename": str(server.data_dir / "catalog.sqlite")}]
    load("inline", "1/model.onnx", 2, output=labels).raise_for_status()
    assert "leads out" in server.model("inline").status["notes"][0]


@needs_data
def test_tritons_example_repository(start):
    server = start("--models", CORPUS / "triton-onnx")
    numbers = np.arange(32).reshape(2, 16)
    for name, kind in (("simple", np.int32), ("simple_int8", np.int8)):
        inputs = {"INPUT0": numbers.astype(kind), "INPUT1": np.ones_like(numbers, kind)}
        served = server.model(name)
        assert (served.infer(inputs)["OUTPUT1"] == numbers - 1).all()
        assert served.status["notes"] == []
    assert "'python'" in server.http.get("/v2/models/simple_identity").json()["error"]


HOLDS_UP_THE_IMPORT = """
import sys, time
from pathlib import Path

def wait_at_the_gate(event, arguments):
    if event == "open" and str(arguments[0]).endswith("large.onnx"):
        while not Path(__file__).with_name("go").exists():
            time.sleep(0.01)

sys.addaudithook(wait_at_the_gate)
"""


def test_the_server_is_live_during_the_first_import_and_ready_only_after_it(start, tmp_path):
    write(tmp_path, {"models/large.onnx": scale(2), "sitecustomize.py": HOLDS_UP_THE_IMPORT})
    flags, env = ("--models", tmp_path / "models"), {"PYTHONPATH": str(tmp_path)}
    server = start(*flags, env=env, until="live")
    assert server.serve(scale(3)).infer(ONE)["y"] == 3
    assert "--models" in server.http.get("/v2/health/ready").json()["error"]
    with ThreadPoolExecutor() as threads:
        early = threads.submit(server.http.get, "/v2/models/large/status")
        assert not wait([early], 0.3).done
        (tmp_path / "go").touch()
    assert early.result().status_code == 200
    wait_for(lambda: server.http.get("/v2/health/ready").is_success)
    assert server.model("large").infer(ONE)["y"] == 2
