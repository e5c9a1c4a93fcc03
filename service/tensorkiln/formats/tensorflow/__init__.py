"""GraphDef, SavedModel, Keras and TensorFlow Lite. Importing this imports no framework."""

import pkgutil

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found, Original, require
from tensorkiln.formats.tensorflow.find import recognize

__all__ = ["open_original", "recognize"]

_OPENERS = {
    "graphdef": "frozen:open_graph_def",
    "savedmodel": "saved:open_saved_model",
    "keras": "keras_model:open_keras",
    "tflite": "lite:open_lite",
}


def open_original(found: Found, context: Context) -> Original:
    require("tensorflow", "tensorflow", "tf2onnx")
    if context.options.signature is not None and found.format in ("graphdef", "keras"):
        raise InvalidModel(f"a {found.format} model has no signatures; leave signature= out")
    original: Original = pkgutil.resolve_name(f"{__name__}.{_OPENERS[found.format]}")(
        found, context
    )
    return original
