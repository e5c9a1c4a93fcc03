"""Completes the OpenAPI document with what FastAPI cannot read off the routes.

The examples run on `make run`'s models. Those that change something use the model `mine`, which
the example upload makes.
"""

import re
from typing import Any

from fastapi import FastAPI

from tensorkiln.documents import Problem

_ABOUT = (
    "The examples use `fahrenheit`, which `make run` serves, and `mine`, which the example of the "
    "upload makes."
)
_IN_PATH = {
    "name": ("The model", "fahrenheit"),
    "version": ("A version's number, or an alias", "1"),
    "label": ("An alias", "default"),
    "alias": ("Starts with a letter", "default"),
    "tensor": ("The name of a tensor of the optimizer's state", "Accl___slope"),
}
# These need a model that may be changed, or one that has been trained.
_ON_MINE = re.compile(r"^delete |^post /v2/models/{name}$|/aliases/|/labels/|/optimizer")
_MINE = """<ir_version: 10, opset_import: ["" : 21]>
mine (float[N] x) => (float[N] y)
<float slope = {2.0}, float Accl___slope = {0.25}>
{ y = Mul(x, slope) }
"""

_FILE = {"type": "string", "format": "binary"}
_PARTS = {"model": {"type": "array", "items": _FILE}, "samples": _FILE, "checkpoint": _FILE}
_UPLOAD = {
    "application/octet-stream": {"schema": _FILE, "example": _MINE},
    "multipart/form-data": {
        "schema": {"type": "object", "required": ["model"], "properties": _PARTS}
    },
}
_FAILURE = {
    "description": "What is wrong, and its code",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
_BYTES = ["application/octet-stream"]
_NOT_JSON = {
    "/file": _BYTES,
    "/{tensor}": _BYTES,
    "/infer": ["application/json", *_BYTES],
    "/graph": [
        *("application/json", "text/vnd.graphviz"),
        *("image/svg+xml", "image/png", "application/pdf"),
    ],
    "/metrics": ["text/plain"],
}


class Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            _complete(super().openapi())
        return super().openapi()


def _complete(document: dict[str, Any]) -> None:
    document["info"]["description"] = _ABOUT
    schemas = document["components"]["schemas"]
    schemas["Problem"] = Problem.model_json_schema()
    # FastAPI's own form of error, which this server never sends.
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            _declare_path(operation, path, on_mine=bool(_ON_MINE.search(f"{method} {path}")))
            _declare_replies(operation["responses"], path)
    upload = document["paths"]["/v2/models/{name}"]["post"]
    upload["requestBody"] = {"required": True, "content": _UPLOAD}
    for status, meaning in (("200", "The same as the newest version"), ("201", "Ready, with wait")):
        upload["responses"][status] = upload["responses"]["202"] | {"description": meaning}


def _declare_path(operation: dict[str, Any], path: str, *, on_mine: bool) -> None:
    """Routes that share a handler do not declare the parameters in which they differ."""
    in_path = []
    for name in re.findall(r"{(\w+)}", path):
        description, example = _IN_PATH[name]
        schema = {"type": "string", "examples": ["mine" if on_mine and name == "name" else example]}
        about = {"name": name, "in": "path", "required": True, "description": description}
        in_path.append(about | {"schema": schema})
    others = [each for each in operation.get("parameters", []) if each["in"] != "path"]
    operation["parameters"] = in_path + others


def _declare_replies(responses: dict[str, Any], path: str) -> None:
    responses.pop("422", None)
    responses["default"] = _FAILURE
    if types := _NOT_JSON.get(path[path.rindex("/") :]):
        responses["200"]["content"] = {media_type: {} for media_type in types}
