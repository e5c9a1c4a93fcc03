"""TensorFlow Serving's REST API, on ONNX models. `test_signatures` has its own."""

import base64
import json

import httpx
import numpy as np
import pytest

from tests.networks import floats, model

GRAPHS = {
    "double": "(float[N, 2] x) => (float[N, 2] y) { y = Add(x, x) }",
    "any": "(float[] x) => (float[] y) { y = Identity(x) }",
    "pair": """(int32[N, 2] a, float[N] b) => (int32[N, 2] twice, float[N] minus) {
        twice = Add(a, a) minus = Neg(b) }""",
    "total": """(float[N] x) => (float[N] y, float sum) {
        y = Neg(x) sum = ReduceSum<keepdims=0>(x) }""",
    "column": "(float[N, 1] x) => (float[N, 1] y) { y = Neg(x) }",
    "words": """(string[N] x) => (string[N] y, string[N] y_bytes) {
        y = Identity(x) y_bytes = Identity(x) }""",
}


@pytest.fixture(scope="module")
def names(server):
    return {key: server.serve(model(graph)).name for key, graph in GRAPHS.items()}


@pytest.fixture(scope="module", params=["fast lane", "FastAPI", "large"])
def predict(request, server, names):
    # A query string keeps a request off the fast lane. Padding takes it to the bulk parser.
    params = {"slow": "1"} if request.param == "FastAPI" else None
    padding = " " * 5000 * (request.param == "large")

    def post(key, body, where=""):
        text = (body if isinstance(body, str) else json.dumps(body)) + padding
        return http.post(f"/v1/models/{names[key]}{where}:predict", content=text)

    with httpx.Client(base_url=server.url, params=params, trust_env=False, timeout=60) as http:
        yield post


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


@pytest.mark.parametrize(
    ("key", "body", "expected"),
    [
        ("double", {"instances": [[1, 2], [3, 4.5]]}, {"predictions": [[2, 4], [6, 9]]}),
        (
            "double",
            {"instances": [{"x": [1, 2]}, {"x": [3, 4]}]},
            {"predictions": [[2, 4], [6, 8]]},
        ),
        ("double", {"inputs": [[1, 2]], "signature_name": ""}, {"outputs": [[2, 4]]}),
        (
            "double",
            {"signature_name": "serving_default", "inputs": {"x": [[1, 2]]}},
            {"outputs": [[2, 4]]},
        ),
        ("column", {"instances": [1, 2]}, {"predictions": [-1, -2]}),
        ("column", {"instances": [[1], [2]]}, {"predictions": [[-1], [-2]]}),
        ("any", {"inputs": 2.5}, {"outputs": 2.5}),
        ("any", {"inputs": [[], []]}, {"outputs": [[], []]}),
        (
            "pair",
            {"instances": [{"a": [1, 2.0], "b": 3}, {"b": 6, "a": [4, 5]}]},
            {"predictions": [{"twice": [2, 4], "minus": -3}, {"twice": [8, 10], "minus": -6}]},
        ),
        (
            "pair",
            {"inputs": {"b": [3], "a": [[1, 2]]}},
            {"outputs": {"twice": [[2, 4]], "minus": [-3]}},
        ),
        ("total", {"inputs": [1, 2]}, {"outputs": {"y": [-1, -2], "sum": 3}}),
        (
            "words",
            {"instances": [b64(b"hi?>>"), {"b64": "aGk_Pj4"}, "é"]},
            {
                "predictions": [
                    {"y": y, "y_bytes": b64(y.encode())} for y in ("hi?>>", "hi?>>", "é")
                ]
            },
        ),
    ],
)
def test_rows_and_columns(predict, key, body, expected):
    assert predict(key, body).json() == expected


def test_numbers_that_json_lacks(predict):
    assert predict("any", '{"instances": [[NaN, -0], [-Infinity, 1]]}').text == (
        '{"predictions":[[NaN,-0.0],[-Infinity,1.0]]}'
    )
    assert predict("any", '{"inputs": Infinity}').text == '{"outputs":Infinity}'
    rows = predict("pair", '{"instances": [{"a": [1, 1], "b": NaN}]}').text
    assert rows == '{"predictions":[{"twice":[2,2],"minus":NaN}]}'


def test_an_image_comes_back_exactly(predict):
    x = floats(2, 30, 20, 3)
    result = predict("any", {"instances": x.tolist()}).json()["predictions"]
    assert np.array_equal(np.float32(result), x)


def test_a_request_as_an_editor_saves_it(predict):
    text = "\ufeff" + json.dumps({"instances": [[1, 2]]}, indent=2).replace("\n", "\r\n")
    assert predict("double", text).json() == {"predictions": [[2, 4]]}


@pytest.mark.parametrize(
    ("key", "body", "words"),
    [
        ("double", {"instances": [[1, 2]], "inputs": [[1, 2]]}, "either 'instances' or 'inputs'"),
        ("double", {"data": [[1, 2]]}, "either 'instances' or 'inputs'"),
        ("double", {"instances": []}, "is empty"),
        ("double", {"instances": 5}, "Expected `array`"),
        ("double", {"instances": [1, 2]}, "expected FP32 [-1, 2], got FP32 [2]"),
        ("double", {"instances": [[1, 2], [3]]}, "ragged"),
        ("double", {"instances": [[1, 2], [3, [4]]]}, "ragged"),
        ("any", {"instances": [[1, 2], [3], [4, 5, 6]]}, "ragged"),
        ("any", {"instances": [1, [2]]}, "ragged"),
        ("double", {"instances": [[1, "2"]]}, "expected a number"),
        ("double", {"instances": [{"x": [1, 2]}, [3, 4]]}, "instance 1 is not an object of 'x'"),
        ("double", {"inputs": {"z": [[1, 2]]}}, "it takes 'x'"),
        ("double", {"inputs": [[1, 2]], "signature_name": "other"}, "'serving_default'"),
        ("double", {"inputs": [[1, 2]], "signature": "other"}, "'signature_name'"),
        ("pair", {"instances": [[1, 2]]}, "the model takes 'a', 'b'"),
        ("pair", {"inputs": {"a": [[1, 2]]}}, "'b' (FP32 [-1]) is missing"),
        ("pair", {"inputs": {"a": [[1, 2.5]], "b": [1]}}, "expected an integer"),
        ("total", {"instances": [1, 2]}, "send 'inputs' instead"),
        ("words", {"instances": [{"b64": "no!"}]}, "Base64"),
        ("words", {"instances": [b64(b"\xff")]}, "not UTF-8"),
        ("any", '{"inputs": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32 deep"),
        ("any", '{"inputs": ' + "[" * 2000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_are_named(predict, key, body, words):
    response = predict(key, body)
    assert (response.status_code, words in response.json()["error"]) == (400, True), response.text


def test_versions_labels_status_and_metadata(server):
    name = server.serve(model(GRAPHS["double"])).name
    server.serve(model(GRAPHS["double"].replace("Add", "Mul")), name)
    assert server.upload(b"not a model", name).status_code == 422
    server.http.put(f"/v2/models/{name}/aliases/stable", json={"weights": {"1": 1}})
    path = f"/v1/models/{name}"
    routes = {"": 2, "/versions/1": 1, "/versions/002": 2, "/labels/stable": 1}
    for where, version in routes.items():
        for query in ("", "?slow"):
            url = f"{path}{where}:predict{query}"
            response = server.http.post(url, json={"instances": [[3, 3]]})
            assert response.json() == {"predictions": [[3 + 3 * version] * 2]}
            assert response.headers["tensorkiln-version"] == str(version)

    def states(where):
        found = server.http.get(path + where).json()["model_version_status"]
        return [(each["version"], each["state"], each["status"]["error_code"]) for each in found]

    assert states("") == [
        ("3", "END", "UNKNOWN"),
        ("2", "AVAILABLE", "OK"),
        ("1", "AVAILABLE", "OK"),
    ]
    assert states("/labels/stable") == states("/versions/1") == [("1", "AVAILABLE", "OK")]
    assert server.http.get(f"{path}/versions/9").status_code == 404

    metadata = server.http.get(f"{path}/labels/stable/metadata").json()
    assert metadata["model_spec"]["version"] == "1"
    x = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
    assert (x["dtype"], [dim["size"] for dim in x["tensor_shape"]["dim"]]) == (
        "DT_FLOAT",
        ["-1", "2"],
    )
