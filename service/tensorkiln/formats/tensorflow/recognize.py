"""Finds the TensorFlow model in an upload by its content."""

import posixpath
import re
from pathlib import Path

from tensorkiln.errors import UnknownFormat
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Found
from tensorkiln.formats.unpack import PREAMBLE, Upload, head_of

_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_GRAPH_TEXT = PREAMBLE + rb"(?:node|library|versions)\s*:?\s*[{<\[]"
_SAVED_MODEL_TEXT = PREAMBLE + rb"(?:saved_model_schema_version|meta_graphs)\s*[:{<]"
TEXT_PROTO = _GRAPH_TEXT + b"|" + _SAVED_MODEL_TEXT

# In order of precedence, since an export often has other forms of the model lying beside it.
_MARKS = {
    # The schema version, then a meta graph.
    "savedmodel": rb"\x08\x01\x12%b[\x0a\x12\x22\x2a\x3a]|%b" % (_LENGTH, _SAVED_MODEL_TEXT),
    "keras": rb"\x89HDF\r\n",
    # A node, its name and its op.
    "graphdef": rb"\x0a%b\x0a%b[!-~]+\x12[\x01-\x7f][A-Z_]|%b" % (_LENGTH, _LENGTH, _GRAPH_TEXT),
    "tflite": rb".{4}TFL3",
}


def recognize(upload: Upload) -> Found | None:
    """A `.keras` file is found once unpacked, by its config."""
    formats = {name: _format_of(path) for name, path in upload.items()}
    configs = [name for name in upload if _is_keras_config(name, upload)]
    for format_ in _MARKS:
        names = [name for name, own in formats.items() if own == format_]
        if names := (configs if format_ == "keras" and configs else names):
            return Found("tensorflow", format_, upload, _newest(names))
    if any(re.search(r"\.data-\d{5}-of-\d{5}$", name) for name in upload):
        raise UnknownFormat(
            "the upload is a TensorFlow checkpoint, which holds weights but no model to serve; "
            "restore it, export it with tf.saved_model.save and upload that folder as a zip"
        )
    return None


def _format_of(path: Path) -> str | None:
    head = head_of(path)
    return next((format_ for format_, mark in _MARKS.items() if re.match(mark, head, re.S)), None)


def _is_keras_config(name: str, upload: Upload) -> bool:
    folder, base = posixpath.split(name)
    weights = (posixpath.join(folder, f"model.weights.{kind}") for kind in ("h5", "npz"))
    return base == "config.json" and any(each in upload for each in weights)


def _newest(names: list[str]) -> str:
    """Of models that differ only in a version folder, the one that TensorFlow Serving takes."""
    version = re.compile(r"(?<![^/])[0-9]{1,20}(?=/)")
    if len({version.sub("", name) for name in names}) > 1:
        raise refusals.several_models(names)
    return max(names, key=lambda name: [int(number) for number in version.findall(name)])
