"""Finds the ONNX model in an upload by its content, in any of its four encodings."""

import re
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from tensorkiln.errors import InvalidModel
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Found
from tensorkiln.formats.unpack import PREAMBLE, Upload, head_of
from tensorkiln.formats.unrecognized import identify

_PROTOBUF_LIMIT = 2**31
# The IR version, then the tag of another of a model's fields.
_BINARY = rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]"
_FIELDS = rb"ir_?[vV]ersion|opset_?[iI]mport|producer_?[nN]ame|doc_?[sS]tring|graph"
_TEXT_FORMS = {
    "json": PREAMBLE + rb'\{\s*"(?:%b)"' % _FIELDS,
    "textproto": PREAMBLE + rb"(?:%b)\s*[:{]" % _FIELDS,
    "onnxtxt": PREAMBLE + rb"(?:<%b\w+\s*:|[^\s(]+\s*\([^{]*\)\s*=>)" % PREAMBLE,
}
_NOT_PARSED = (
    DecodeError,
    json_format.Error,
    text_format.Error,
    onnx.parser.ParseError,
    ValueError,
)


def recognize(upload: Upload) -> Found | None:
    """`Found.parsed` is the model, without its external data."""
    models: dict[str, onnx.ModelProto] = {}
    failure = None
    for name, path in upload.items():
        if encoding := _encoding_of(path):
            try:
                models[name] = _parse(path, encoding)
            except InvalidModel as error:
                # Raw weights may look like a model by chance, so this counts only if none is found.
                failure = error
    if len(models) > 1:
        raise refusals.several_models(models)
    if failure and not models:
        raise failure
    return next((Found("onnx", "onnx", upload, *each) for each in models.items()), None)


def _encoding_of(path: Path) -> str | None:
    head = head_of(path)
    if re.match(_BINARY, head):
        return "protobuf"
    if identify(path):
        return None
    for encoding, pattern in _TEXT_FORMS.items():
        if re.match(pattern, head):
            return encoding
    # Protobuf's fields may come in any order, and a model may lack its IR version.
    if head[:1] in (b"\x12", b"\x3a", b"\x42"):
        with suppress(InvalidModel):
            return "protobuf" if _parse(path, "protobuf").graph.output else None
    return None


def _parse(path: Path, encoding: str) -> onnx.ModelProto:
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InvalidModel(
            "an ONNX file cannot exceed 2 GiB; save it with save_as_external_data=True and upload "
            "the graph together with its data"
        )
    try:
        if encoding == "protobuf":
            model = onnx.load_model_from_string(path.read_bytes())
        else:
            model = _parse_text(path.read_text(encoding="utf-8-sig"), encoding)
    except DecodeError:
        raise InvalidModel(
            "the file starts like an ONNX model but is cut short, damaged, or nested deeper than "
            "protobuf reads; download or export it again"
        ) from None
    except _NOT_PARSED as error:
        cause = error.args[0].decode() if isinstance(error.args[0], bytes) else str(error)
        # The parser quotes a whole line, and gives its reason last.
        cause = f"{cause[:400]} ... {cause[-400:]}" if len(cause) > 1000 else cause
        raise InvalidModel(f"the model's text ({encoding}) does not parse: {cause}") from None
    if not model.HasField("graph"):
        raise InvalidModel("the file starts like an ONNX model but holds no graph")
    return model


def _parse_text(text: str, encoding: str) -> onnx.ModelProto:
    if encoding == "json":
        return json_format.Parse(text, onnx.ModelProto())
    if encoding == "textproto":
        return text_format.Parse(text, onnx.ModelProto())
    return onnx.parser.parse_model(text)
