"""Reads the optimizer state of TensorFlow and Keras uploads."""

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.tensorflow.read import OBJECT_GRAPH, graph_def
from tensorkiln.formats.tensorflow.read.keras import is_hdf5
from tensorkiln.formats.tensorflow.state import graphs, keras_files, objects
from tensorkiln.formats.tensorflow.state.variables import checkpoint_of
from tensorkiln.training.findings import Findings


def read_state(found: Found, context: Context) -> list[Findings]:
    if found.format == "keras":
        if is_hdf5(found):
            return keras_files.read_h5(found)
        return keras_files.read_archive(found, context)
    if found.format == "graphdef":
        return graphs.read(graph_def(found), {})
    if found.format == "savedmodel":
        saved = checkpoint_of(found, context)
        if OBJECT_GRAPH in saved:
            return objects.read(saved, found)
        return graphs.read(graph_def(found), saved)
    return []
