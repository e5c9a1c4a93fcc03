"""Sketches an upload in each of TensorFlow's formats."""

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.sketch.graphs import sketch_graph_def, sketch_saved_model
from tensorkiln.formats.tensorflow.sketch.keras import sketch_keras
from tensorkiln.formats.tensorflow.sketch.lite import sketch_lite
from tensorkiln.graph.sketch import Sketch

_SKETCHERS = {
    "graphdef": sketch_graph_def,
    "savedmodel": sketch_saved_model,
    "keras": sketch_keras,
    "tflite": sketch_lite,
}


def sketch_source(found: Found, context: Context) -> Sketch:
    return _SKETCHERS[found.format](found, context)
