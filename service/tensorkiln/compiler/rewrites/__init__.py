"""Changes to an ONNX model, one to a module. None is trusted: every result is verified."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import onnx

from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE


class Inapplicable(Exception):
    """Says why a rewrite, or a runtime, does not suit a model."""


def rewritten(source: Path, change: Callable[[onnx.ModelProto], onnx.ModelProto]) -> Path:
    return saved(change(onnx.load(source)))


def saved(model: onnx.ModelProto) -> Path:
    """Move the model's weights into a new temporary folder, and write it beside them."""
    target = Path(tempfile.mkdtemp(), MODEL_FILE)
    onnx.save(model, target, save_as_external_data=True, location=WEIGHTS_FILE)
    return target
