"""Triton's extensions, with its own clients for HTTP and gRPC as they come."""

import gzip
import json
import queue
import zlib
from functools import partial

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.networks import floats, mlp, model, reference
from tests.rpc import grpc_address
from tests.server import decode_reply, wait_for

SCORES = "(float[N, 4] x) => (float[N, 4] y) { y = Identity(x) }"
ENDLESS = """(int64 x) => (float y) {
    y = Loop (x, "", start) <body = b (int64 i, bool c, float v) => (bool d, float w) {
        d = Identity(c)
        w = Neg(v)
    }>
}"""


class Client:
    """One face for the two clients, which differ in how they give documents."""

    def __init__(self, module, address):
        self.module, self.own = module, module.InferenceServerClient(address)
        self.is_grpc = module is tritonclient.grpc

    def document(self, call, *arguments):
        return getattr(self.own, call)(*arguments, **({"as_json": True} if self.is_grpc else {}))

    def inputs(self, **arrays):
        return [
            self.module.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(
                a
            )
            for name, a in arrays.items()
        ]

    def infer(self, name, x, **options):
        return self.own.infer(name, self.inputs(x=x), **options).as_numpy("y")

    def states(self, name):
        index = self.document("get_model_repository_index")
        entries = index["models"] if self.is_grpc else index
        return [(e["version"], e["state"], e.get("reason")) for e in entries if e["name"] == name]


@pytest.fixture(scope="module", params=["http", "grpc"])
def client(request, server):
    if request.param == "http":
        own = Client(tritonclient.http, f"127.0.0.1:{server.port}")
    else:
        own = Client(tritonclient.grpc, grpc_address(server))
    yield own
    own.own.close()


@pytest.fixture(scope="module")
def scores(server):
    return server.serve(model(SCORES))


def test_health_and_metadata(client, scores):
    assert client.own.is_server_live() and client.own.is_server_ready()
    assert client.own.is_model_ready(scores.name) and client.own.is_model_ready(scores.name, "1")
    assert not client.own.is_model_ready(scores.name, "2") and not client.own.is_model_ready("no")
    extensions = client.document("get_server_metadata")["extensions"]
    assert "statistics" in extensions and not any("shared" in each for each in extensions)
    [described] = client.document("get_model_metadata", scores.name)["inputs"]
    assert (described["datatype"], [*map(int, described["shape"])]) == ("FP32", [-1, 4])


def test_the_config_leaves_out_the_axis_of_a_batch(server, client, scores):
    def shown(name):
        config = client.document("get_model_config", name)
        config = config.get("config", config)
        [x] = config["input"]
        return config.get("max_batch_size", 0), x["data_type"], [*map(int, x["dims"])]

    assert shown(scores.name) == (1024, "TYPE_FP32", [4])
    words = server.serve(model("(string[2, N] x) => (string[2, N] y) { y = Identity(x) }"))
    assert shown(words.name) == (0, "TYPE_STRING", [2, -1])
    x = np.array([["a", "é"], ["", "b\0"]], object)
    sent = np.vectorize(str.encode, otypes=[object])(x)
    assert client.infer(words.name, sent).tolist() == sent.tolist()


def test_statistics_count_requests_and_rows(server, client):
    name = server.serve(model(SCORES)).name
    for rows in (1, 3):
        client.infer(name, floats(rows, 4))
    with pytest.raises(InferenceServerException, match=r"expected FP32 \[-1, 4\]"):
        client.infer(name, floats(1, 5))
    [own] = client.document("get_inference_statistics", name, "1")["model_stats"]
    counts = {key: int(value.get("count", 0)) for key, value in own["inference_stats"].items()}
    assert (counts["success"], counts["fail"], counts["queue"]) == (2, 1, 2)
    assert (int(own["inference_count"]), int(own["execution_count"])) == (4, 2)
    assert name in [e["name"] for e in client.document("get_inference_statistics")["model_stats"]]


def test_load_with_files_then_classify_unload_and_load_again(server, client):
    name = f"fruit-{'grpc' if client.is_grpc else 'http'}"
    output = {"name": "y", "data_type": "TYPE_FP32", "dims": [4], "label_filename": "labels.txt"}
    config = json.dumps({"backend": "onnxruntime", "max_batch_size": 8, "output": [output]})
    files = {
        "file:1/model.onnx": model(SCORES).SerializeToString(),
        "file:labels.txt": b"fig\r\nlime\r\nplum\r\n",
    }
    client.own.load_model(name, config=config, files=files)
    assert client.states(name) == [("1", "READY", None)]
    shown = client.document("get_model_config", name)
    assert shown.get("config", shown)["max_batch_size"] == 8

    x = np.float32([[1, 5, 10, 4], [0.5, 0.5, -1, 3.25]])
    top = client.infer(name, x, outputs=[client.module.InferRequestedOutput("y", class_count=2)])
    assert top.tolist() == [[b"10.0:2:plum", b"5.0:1:lime"], [b"3.25:3", b"0.5:0:fig"]]

    client.own.unload_model(name)
    assert client.states(name) == [("1", "UNAVAILABLE", "unloaded")]
    assert not client.own.is_model_ready(name)
    with pytest.raises(InferenceServerException, match="unloaded"):
        client.infer(name, x)
    client.own.load_model(name)
    assert client.infer(name, x).tolist() == x.tolist()


def test_loads_that_cannot_be_done(client, scores):
    for name, options, words in [
        ("absent", {}, "no model 'absent'"),
        (scores.name, {"config": "{}"}, "only with the model's files"),
        (scores.name, {"config": "name: 'x'"}, "'config' is not JSON"),
    ]:
        with pytest.raises(InferenceServerException, match=words):
            client.own.load_model(name, **options)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(client, scores, coding):
    sides = [""] if client.is_grpc else ["request_", "response_"]
    options = {f"{side}compression_algorithm": coding for side in sides}
    x = np.resize(floats(50, 4), (100_000, 4))
    assert np.array_equal(client.infer(scores.name, x, **options), x)


def test_timeout_and_priority(server, client, scores):
    x = floats(1, 4)
    assert np.array_equal(client.infer(scores.name, x, priority=2, timeout=30_000_000), x)
    endless = server.serve(model(ENDLESS, start=np.float32(1)))
    with pytest.raises(InferenceServerException, match=r"deadline of 0\.05") as refusal:
        client.infer(endless.name, np.array(2**62), timeout=50_000)
    assert refusal.value.status() in ("504", "StatusCode.DEADLINE_EXCEEDED")


def test_a_grpc_call_that_is_given_up_ends_long_before_the_servers_deadline(server):
    name = server.serve(model(ENDLESS, start=np.float32(1))).name
    client = Client(tritonclient.grpc, grpc_address(server))
    with client.own:
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer(name, np.array(2**62), client_timeout=0.2)
        statistics = partial(client.own.get_inference_statistics, name)
        wait_for(lambda: statistics().model_stats[0].inference_stats.fail.count, seconds=20)
        assert client.infer(name, np.array(3)) == -1


def test_shared_memory_and_sequences_are_refused(client, scores):
    shared = client.module.InferInput("x", [1, 4], "FP32").set_shared_memory("region", 16)
    wanted = client.module.InferRequestedOutput("y")
    wanted.set_shared_memory("region", 16)
    for call in (
        lambda: client.own.register_system_shared_memory("region", "/key", 16),
        client.own.get_cuda_shared_memory_status,
        lambda: client.own.infer(scores.name, [shared]),
        lambda: client.infer(scores.name, floats(1, 4), outputs=[wanted]),
    ):
        with pytest.raises(InferenceServerException, match="shared memory is not supported"):
            call()
    with pytest.raises(InferenceServerException, match="sequences are not supported"):
        client.infer(scores.name, floats(1, 4), sequence_id=7, sequence_start=True)


def test_a_stream_answers_in_order_and_outlives_a_bad_request(server):
    network, results = mlp(), queue.SimpleQueue()
    name, client = server.serve(network).name, Client(tritonclient.grpc, grpc_address(server))
    xs = [floats(1, 96 + (number == 3), seed=number) for number in range(200)]
    client.own.start_stream(lambda result, error: results.put(result or error))
    for number, x in enumerate(xs):
        client.own.async_stream_infer(name, client.inputs(x=x), request_id=str(number))
    client.own.close()
    for number, x in enumerate(xs):
        result = results.get(timeout=60)
        if number == 3:
            assert "expected FP32" in result.message()
            continue
        assert result.get_response().id == str(number)
        [(output, right)] = reference(network, {"x": x}).items()
        np.testing.assert_allclose(result.as_numpy(output), right, atol=1e-5)


def post(served, body, **headers):
    return served.http.post(f"{served.path}/infer", content=body, headers=headers)


def test_a_raw_body(server, scores):
    raw, x = {"Inference-Header-Content-Length": "0"}, floats(2, 4)
    response = post(scores, x.tobytes(), **raw)
    assert np.array_equal(decode_reply(response.content, response.headers)["y"], x)
    assert "needs 16 bytes, got 17" in post(scores, bytes(17), **raw).text
    word = server.serve(model("(string[1] x) => (string[1] y) { y = Identity(x) }"))
    response = post(word, "héllo".encode(), **raw)
    assert decode_reply(response.content, response.headers)["y"].tolist() == ["héllo"]


def test_a_reply_is_compressed_only_for_a_client_that_prefers_one_coding(scores):
    body = json.dumps(
        {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
    )
    for offer, coding in [
        ("gzip", "gzip"),
        ("gzip;q=0.5, deflate", "deflate"),
        ("gzip, deflate, identity;q=0", "gzip"),
        ("gzip, deflate, br", None),
        ("gzip;q=0", None),
    ]:
        response = post(scores, body, **{"Accept-Encoding": offer})
        assert response.headers.get("content-encoding") == coding
        assert response.json()["outputs"][0]["data"] == [1, 2, 3, 4]

    halves = gzip.compress(body[:30].encode()) + gzip.compress(body[30:].encode())
    assert post(scores, halves, **{"Content-Encoding": "gzip"}).status_code == 200
    for coding, content, words in [
        ("gzip", body, "not in gzip"),
        ("deflate", zlib.compress(body.encode())[:-6], "ends in the middle"),
        ("br", body, "not gzip or deflate"),
    ]:
        response = post(scores, content, **{"Content-Encoding": coding})
        assert (response.status_code, words in response.text) == (400, True), response.text
