"""Tensors on the wire, through both HTTP lanes."""

import json

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln.tensors import DTYPES, FLOATS
from tests.networks import ONNX_TYPES, floats, model
from tests.server import Served, decode_reply, encode_request


@pytest.fixture(scope="module", params=["fast lane", "FastAPI"])
def http(request, server):
    # The fast lane leaves alone any request that has a query string.
    params = {"slow": "1"} if request.param == "FastAPI" else None
    with httpx.Client(base_url=server.url, params=params, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def statuses(server):
    graphs = {
        datatype: f"({name}[] x) => ({name}[] y) {{ y = Identity(x) }}"
        for datatype, name in ONNX_TYPES.items()
    }
    graphs["pair"] = "(float[N, 2] a, float[N, 2] b) => (float[N, 2] sum, float[N, 2] gap) {"
    graphs["pair"] += "sum = Add(a, b) gap = Sub(a, b) }"
    return {key: server.serve(model(graph)).status for key, graph in graphs.items()}


@pytest.fixture(scope="module")
def echo(http, statuses):
    return {key: Served(http, status) for key, status in statuses.items()}


def send(served, body, **headers):
    content = body if isinstance(body, str | bytes) else json.dumps(body)
    return served.http.post(f"{served.path}/infer", content=content, headers=headers)


def literal(datatype, shape, data, padding=0):
    """A request whose data is the given text. Padding sends it to the parser of large bodies."""
    head = f'"name": "x", "datatype": "{datatype}", "shape": {shape}'
    return f'{{"inputs": [{{{head}, "data": {data}}}]{" " * padding}}}'


@st.composite
def arrays(draw):
    datatype = draw(st.sampled_from(sorted(DTYPES)))
    shape = draw(st.lists(st.integers(0, 4), max_size=3) | st.just([3, 500]))
    count, dtype = int(np.prod(shape)), DTYPES[datatype]
    if datatype == "BYTES":
        words = draw(st.lists(st.text(), min_size=1, max_size=5))
        return datatype, np.resize(np.array(words, object), shape)
    bits = np.random.default_rng(draw(st.integers(0, 2**32))).bytes(count * dtype.itemsize)
    array = (
        np.frombuffer(bits, np.uint8) % 2 if datatype == "BOOL" else np.frombuffer(bits, np.uint8)
    )
    return datatype, array.view(dtype).reshape(shape)


@settings(max_examples=300)
@given(arrays(), st.sampled_from(["binary", "flat", "nested"]), st.booleans())
def test_any_tensor_comes_back_bit_for_bit(echo, typed, form, finite):
    datatype, array = typed
    if datatype in FLOATS and form != "binary":
        # JSON has one NaN, where the bits have many.
        with np.errstate(invalid="ignore"):
            array = np.where(np.isnan(array), 1 if finite else np.nan, array).astype(array.dtype)
    if form == "nested" and array.size:
        response = send(
            echo[datatype], literal(datatype, list(array.shape), json.dumps(array.tolist()))
        )
        result = decode_reply(response.raise_for_status().content, response.headers)["y"]
    else:
        result = echo[datatype].infer({"x": array}, binary=form == "binary")["y"]
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    assert (
        result.tolist() == array.tolist()
        if datatype == "BYTES"
        else result.tobytes() == array.tobytes()
    )


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("datatype", "shape", "data", "expected"),
    [
        ("FP32", [4], "[NaN, Infinity, -Infinity, 1]", "[NaN,Infinity,-Infinity,1.0]"),
        ("FP32", [3], "[-0, -0.0, 0]", "[-0.0,-0.0,0.0]"),
        ("FP32", [2], "[3.4028235e38, 1e-45]", "[3.4028235e+38,1e-45]"),
        ("FP32", [], "2.5", "[2.5]"),
        ("FP64", [1], "[100000000000000000000000]", "[1e+23]"),
        ("FP16", [2], "[65504, 0.5]", "[65504.0,0.5]"),
        ("INT64", [2], "[9223372036854775807, -9223372036854775808]", None),
        ("UINT64", [1], "[18446744073709551615]", None),
        ("INT32", [3], "[1.0, 2e1, -0]", "[1,20,0]"),
        ("BYTES", [3], '["null", "\\ud83d\\ude00", "a\\u0000"]', '["null","😀","a\\u0000"]'),
        ("FP32", [2, 0], "[[], []]", "[]"),
    ],
)
def test_values_as_people_write_them(echo, datatype, shape, data, expected, padding):
    response = send(echo[datatype], literal(datatype, shape, data, padding))
    assert response.status_code == 200, response.text
    assert repr(response.json()["outputs"][0]["data"]) == repr(json.loads(expected or data))


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize(
    ("datatype", "shape", "data", "words"),
    [
        ("FP32", [2, 2], "[[1, 2, 3], [4]]", "expected a list of 2 at depth 1, got a list of 3"),
        ("FP32", [2, 2], "[[1, [2]], [3, 4]]", "ragged"),
        ("FP32", [3], "[1, [2, 3], []]", "ragged"),
        ("FP32", [2, 3], "[[1, 2], [3, 4], [5, 6]]", "not of shape [2, 3]"),
        ("FP32", [3], "[1.0, 2.0]", "needs 3 values, got 2"),
        ("FP32", [10**12], "[1.0]", "needs 1000000000000 values, got 1"),
        ("FP32", [-1], "[1.0]", "none negative"),
        ("FP32", [0, 2**62, 2**62], "[]", "'x'"),
        ("FP32", [2], "[1.0, null]", "expected a number (FP32) at index 1, got null"),
        ("FP32", [1], '["1.5"]', 'got "1.5"'),
        ("FP32", [1], '["NaN"]', "unquoted"),
        ("FP32", [1], "[true]", "got true"),
        ("FP32", [1], "null", "got null"),
        ("FP32", [1], "[1e40]", "1e+40 at index 0 is out of range for FP32"),
        ("FP64", [1], "[1e400]", "out of range for FP64"),
        ("FP16", [1], "[70000.0]", "out of range for FP16"),
        ("BF16", [1], "[3.4e38]", "out of range for BF16"),
        ("INT64", [1], "[1.7]", "expected an integer (INT64) at index 0, got 1.7"),
        ("INT64", [1], "[9007199254740993.0]", "expected an integer"),
        ("INT64", [1], "[NaN]", "got NaN"),
        ("INT64", [1], "[9223372036854775808]", "out of range for INT64"),
        ("UINT64", [1], "[-1]", "out of range for UINT64"),
        ("UINT8", [2], "[255, 256]", "256 at index 1 is out of range for UINT8"),
        ("INT32", [1], "[true]", "got true"),
        ("BOOL", [1], "[2]", "expected true or false"),
        ("BYTES", [1], "[5]", "expected a string"),
        ("BYTES", [1], '["\\ud800"]', "lone surrogate"),
    ],
)
def test_nothing_is_coerced(echo, datatype, shape, data, words, padding):
    response = send(echo[datatype], literal(datatype, shape, data, padding))
    assert (response.status_code, response.json()["code"]) == (400, "invalid_tensor"), response.text
    assert "input 'x'" in response.json()["error"] and words in response.json()["error"]


def tensor(name, **changes):
    return {"name": name, "datatype": "FP32", "shape": [1, 2], "data": [3, 1]} | changes


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"inputs": [tensor("a")]}, "'b' (FP32 [-1, 2]) is missing"),
        ({"inputs": [tensor("a"), tensor("b"), tensor("c")]}, "it takes 'a', 'b'"),
        ({"inputs": [tensor("a"), tensor("b"), tensor("b")]}, "more than once"),
        ({"inputs": [tensor("a", datatype="FP64")]}, "expected FP32 [-1, 2], got FP64 [1, 2]"),
        ({"inputs": [tensor("a", shape=[2])]}, "expected FP32 [-1, 2], got FP32 [2]"),
        ({"inputs": [tensor("a", shape="1x2")]}, "$.inputs[0].shape"),
        ({"inputs": [tensor("a"), tensor("b")], "outputs": [{"name": "z"}]}, "'sum', 'gap'"),
        (
            {"inputs": [tensor("a"), tensor("b")], "outputs": [{"name": "sum"}] * 2},
            "more than once",
        ),
        ({"inputs": [tensor("a", parameters={"shared_memory_region": "r"})]}, "not supported"),
        ({"inputs": [tensor("a", datatype="\ud800")]}, "expected FP32"),
        ({"instances": [[1, 2]]}, "missing required field `inputs`"),
        ("{'inputs': []}", "not JSON"),
        ("", "not JSON"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_requests(echo, body, words):
    response = send(echo["pair"], body)
    assert (response.status_code, words in response.json()["error"]) == (400, True), response.text


def test_chosen_outputs_with_json_and_binary_mixed(echo):
    binary = {
        "name": "b",
        "datatype": "FP32",
        "shape": [1, 2],
        "parameters": {"binary_data_size": 8},
    }
    outputs = [{"name": "gap", "parameters": {"binary_data": True}}, {"name": "sum"}]
    head = json.dumps({"id": "7", "inputs": [binary, tensor("a")], "outputs": outputs}).encode()
    length = {"Inference-Header-Content-Length": str(len(head))}
    response = send(echo["pair"], head + np.float32([1, 1]).tobytes(), **length)
    results = decode_reply(response.content, response.headers)
    assert [(name, array.tolist()) for name, array in results.items()] == [
        ("gap", [[2, 0]]),
        ("sum", [[4, 2]]),
    ]
    assert b'"id":"7"' in response.content and b'"model_version":"1"' in response.content

    for tail, words in [(bytes(7), "needs 8 bytes, got 7"), (bytes(9), "accounts for")]:
        assert words in send(echo["pair"], head + tail, **length).json()["error"]
    for value, words in [("9999", "past the end"), ("-1", "must be a number")]:
        headers = {"Inference-Header-Content-Length": value}
        assert words in send(echo["pair"], head, **headers).json()["error"]


@pytest.mark.parametrize("coding", ["identity", "gzip"])
def test_a_long_binary_reply_is_sent_in_pieces(echo, coding):
    a, b = np.random.default_rng(0).random((2, 50_000, 2), np.float32)
    body, headers = encode_request({"a": a, "b": b}, binary=True)
    response = send(echo["pair"], body, **headers, **{"accept-encoding": coding})
    assert response.content.endswith((a + b).tobytes() + (a - b).tobytes())


def test_binary_values_are_checked_too(echo):
    assert "0 or 1" in echo["BOOL"].post({"x": np.uint8([2]).view(bool)}).json()["error"]
    assert "not UTF-8" in echo["BYTES"].post({"x": np.array([b"\xff"], object)}).json()["error"]


def test_a_request_as_an_editor_saves_it(echo):
    body = json.dumps({"inputs": [dict(reversed(tensor(name).items())) for name in "ba"]}, indent=2)
    response = send(echo["pair"], "\ufeff" + body.replace("\n", "\r\n"))
    assert response.json()["outputs"][0]["data"] == [6, 2]


def test_inputs_that_the_model_itself_rejects(echo):
    response = echo["pair"].post({"a": floats(2, 2), "b": floats(3, 2)})
    assert (response.status_code, response.json()["code"]) == (400, "inference_failed")
    assert "onnxruntime_src" not in response.text


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_request_gets_an_answer_or_a_400(echo, data):
    padding = data.draw(st.sampled_from([0, 5000]))
    body = bytearray(literal("FP32", [2, 2], "[[1.5, -2], [3e2, 0]]", padding).encode())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, 90))
        body[start : start + data.draw(st.integers(0, 4))] = data.draw(
            st.sampled_from(
                [b"", b"[", b"]", b"[]", b"{}", b",", b'"', b"null", b"\xff", b"9" * 30]
            )
        )
    assert send(echo["FP32"], bytes(body)).status_code in (200, 400)
