"""Completes the OpenAPI document with what FastAPI cannot read off the routes.

The examples run on `make run`'s models. Those that change something use the model `mine`, which
the example upload makes.
"""

import re
from typing import Any

from fastapi import FastAPI

from tensorkiln.documents import Problem

BYTES = "application/octet-stream"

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
_FORM = {"type": "object", "required": ["model"], "properties": _PARTS}
_UPLOAD = {BYTES: {"schema": _FILE, "example": _MINE}, "multipart/form-data": {"schema": _FORM}}
TAKES_UPLOAD = {"requestBody": {"required": True, "content": _UPLOAD}}
_FAILURE = {
    "description": "What is wrong, and its code",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


def takes_json(example: object, schema: dict[str, Any] | None = None) -> dict[str, Any]:
    """For `openapi_extra`, of a route that reads its own body."""
    content = {"schema": schema or {"type": "object"}, "example": example}
    return {"requestBody": {"required": bool(schema), "content": {"application/json": content}}}


def gives(*media_types: str) -> dict[str, Any]:
    """For `openapi_extra`, of a route that writes its own reply."""
    return {"responses": {"200": {"content": {media_type: {} for media_type in media_types}}}}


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
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _FAILURE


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
