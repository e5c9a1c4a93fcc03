"""The requests of Triton's model repository extension."""

from typing import Any, Self

import msgspec

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.binary_tensors import from_base64
from tensorkiln.protocols.json_body import parse_anything

_FILE = "file:"


class _Index(msgspec.Struct):
    ready: bool = False


class _Load(msgspec.Struct):
    parameters: dict[str, Any] | None = None


class Override(msgspec.Struct):
    """What a load brings along: a `ModelConfig`, and files by their path in a model's folder."""

    config: dict[str, Any] | None
    files: dict[str, bytes]

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> Self:
        override = cls(None, {})
        for key, value in parameters.items():
            if key.startswith(_FILE):
                override.files[key.removeprefix(_FILE)] = _content(key, value)
            elif key != "config":
                raise InvalidRequest(f"a load takes 'config' and 'file:PATH', not {key[:200]!r}")
            elif isinstance(value, dict):
                override.config = value
            else:
                text = str(value).encode(errors="replace")
                form = "a model configuration as a JSON object"
                override.config = parse_anything(text, dict[str, Any], form, "'config'")
        return override


def read_index_request(body: bytes) -> bool:
    """Whether only the versions that are ready are wanted."""
    return parse_anything(body.strip() or b"{}", _Index, '{"ready": true}').ready


def read_load_request(body: bytes) -> Override:
    form = '{"parameters": {"config": "{...}", "file:1/model.onnx": BASE64}}'
    return Override.of(parse_anything(body.strip() or b"{}", _Load, form).parameters or {})


def _content(key: str, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        return from_base64(value)
    except ValueError as error:
        raise InvalidRequest(f"{key[:200]!r}: {error}") from None
