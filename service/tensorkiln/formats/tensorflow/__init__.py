"""GraphDef, SavedModel, Keras and TensorFlow Lite. Importing this imports no framework."""

from tensorkiln.errors import UnknownFormat
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.tensorflow.find import recognize

__all__ = ["open_original", "recognize"]


def open_original(found: Found, context: Context) -> Original:
    raise UnknownFormat(f"the upload is a {found.format} model; export it to ONNX and upload that")
