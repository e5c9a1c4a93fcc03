"""The console's files and its example route, without a browser."""

import re
from pathlib import Path

import numpy as np
import pytest

from tensorkiln.api import console
from tests.networks import ONNX_TYPES, model, npz, text

STATIC = Path(console.__file__).with_name("static")


@pytest.mark.parametrize("path", ["/", "/docs", "/console/main.js", "/console/icon.svg"])
def test_pages_come_with_a_strict_policy_and_are_revalidated(server, path):
    response = server.http.get(path).raise_for_status()
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert response.headers["cache-control"] == "no-cache"
    again = server.http.get(path, headers={"If-None-Match": response.headers["etag"]})
    assert again.status_code == 304


@pytest.mark.parametrize("path", ["nothing.js", "lib", "%2e%2e/__init__.py", "%00", "x" * 5000])
def test_only_the_static_files_are_served(server, path):
    response = server.http.get(f"/console/{path}")
    assert (response.status_code, response.json()["code"]) == (404, "not_found")


def test_pages_are_not_in_the_schema(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert [path for path in paths if not path.startswith(("/v1", "/v2", "/metrics"))] == []


def test_no_file_names_another_host():
    files = [path for path in STATIC.rglob("*") if path.is_file()]
    urls = {url for path in files for url in re.findall(r"https?://[^\s\"']+", path.read_text())}
    assert urls == {"http://www.w3.org/2000/svg"}


def run_example(served):
    body = served.http.get(f"{served.path}/example").raise_for_status()
    reply = served.http.post(f"{served.path}/infer", content=body.content)
    assert reply.status_code == 200, reply.text
    return body.json()["inputs"]


# ONNX Runtime takes no model that has both BF16 and BYTES.
@pytest.mark.parametrize("datatypes", [sorted(ONNX_TYPES.keys() - {"BYTES"}), ["BYTES"]])
def test_the_example_has_every_datatype(server, datatypes):
    names = {f"x_{datatype}": ONNX_TYPES[datatype] for datatype in datatypes}
    inputs = ", ".join(f"{kind}[N, 2] {name}" for name, kind in names.items())
    outputs = ", ".join(f"{kind}[N, 2] y{name}" for name, kind in names.items())
    nodes = "\n".join(f"y{name} = Identity({name})" for name in names)
    served = server.serve(text(f"({inputs}) => ({outputs}) {{ {nodes} }}"))
    assert [tensor["datatype"] for tensor in run_example(served)] == datatypes


def test_the_example_has_sizes_that_the_metadata_does_not_tell(server):
    served = server.serve(
        model("(float[N, M] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=(64, 2))
    )
    assert run_example(served)[0]["shape"][1] == 64


def test_a_model_that_takes_no_made_up_input_has_its_sample_as_example(server):
    proto = model(
        "(float[N, M] x) => (float[101, 103] y) { y = Reshape(x, shape) }", shape=[101, 103]
    ).SerializeToString()
    response = server.http.get(f"{server.serve(proto).path}/example")
    assert response.status_code == 404 and "samples" in response.json()["error"]

    sample = np.arange(101 * 103, dtype=np.float32)
    served = server.serve(files={"model": proto, "samples": npz(x=sample[None])})
    assert run_example(served)[0]["data"] == sample.tolist()
