"""The OpenAPI document, and its examples sent to a server with the example models."""

import json
import re
from pathlib import Path

import pytest

from tests.server import Server

MODELS = Path(__file__).parent.parent / "models"
UPLOAD, ALIAS = "/v2/models/{name}", "/v2/models/{name}/aliases/{alias}"
# They take a SavedModel with tf.Example signatures, and no example model is one.
NEED_TENSORFLOW = (":regress", ":classify")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("examples"), "--models", MODELS)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def document(examples):
    return examples.http.get("/openapi.json").json()


def operations(document):
    return [(method, path) for path, own in document["paths"].items() for method in own]


def send_example(http, document, method, path, **query):
    operation = document["paths"][path][method]
    in_path = [each for each in operation["parameters"] if each["in"] == "path"]
    url = path.format(**{each["name"]: each["schema"]["examples"][0] for each in in_path})
    body = None
    for content in operation.get("requestBody", {}).get("content", {}).values():
        if "example" in content:
            body = content["example"]
            body = body if isinstance(body, str) else json.dumps(body)
    assert body or "requestBody" not in operation, (method, path)
    return http.request(method, url, content=body, params=query)


def test_every_example_works(examples, document):
    def succeeds(method, path, **query):
        reply = send_example(examples.http, document, method, path, **query)
        assert reply.is_success, (method, path, reply.text)
        described = document["paths"][path][method]["responses"][str(reply.status_code)]
        assert reply.headers["content-type"].partition(";")[0] in described["content"], path
        return reply

    succeeds("post", UPLOAD, wait=True)
    succeeds("put", ALIAS)
    for method, path in operations(document):
        if path.endswith(NEED_TENSORFLOW):
            reply = send_example(examples.http, document, method, path)
            assert (reply.status_code, "tf.Example" in reply.text) == (400, True), reply.text
        elif method != "delete" and "/repository/models/" not in path:
            succeeds(method, path)
    for action in ("unload", "load"):
        succeeds("post", f"/v2/repository/models/{{name}}/{action}")
    succeeds("delete", ALIAS)
    succeeds("delete", f"{UPLOAD}/versions/{{version}}")
    succeeds("post", UPLOAD)
    succeeds("delete", UPLOAD)
    assert [method for method, _ in operations(document)].count("delete") == 3


def test_every_route_is_described(document):
    for method, path in operations(document):
        operation = document["paths"][path][method]
        assert operation.get("description"), (method, path)
        assert [
            each["name"] for each in operation["parameters"] if not each.get("description")
        ] == []
    referred = re.findall(r"#/components/schemas/([\w-]+)", json.dumps(document))
    assert set(referred) <= document["components"]["schemas"].keys()
