"""Makes an `Original` of an upload in each of TensorFlow's formats."""

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.tensorflow.opening.graph_def import open_graph_def
from tensorkiln.formats.tensorflow.opening.keras import open_keras
from tensorkiln.formats.tensorflow.opening.lite import open_lite
from tensorkiln.formats.tensorflow.opening.saved_model import open_saved_model

_OPENERS = {
    "graphdef": open_graph_def,
    "savedmodel": open_saved_model,
    "keras": open_keras,
    "tflite": open_lite,
}


def open_original(found: Found, context: Context) -> Original:
    if context.options.signature is not None and found.format in ("graphdef", "keras"):
        raise InvalidModel(f"a {found.format} model has no signatures; leave signature= out")
    return _OPENERS[found.format](found, context)
