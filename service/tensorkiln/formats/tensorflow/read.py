"""Reads what `recognize` found, as it is: nothing here judges the model or runs any of it."""

import json
import posixpath
import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from tensorkiln.errors import InvalidModel, UnknownFormat
from tensorkiln.formats.original import Found, require
from tensorkiln.formats.tensorflow.find import TEXT_PROTO
from tensorkiln.formats.unpack import Upload, head_of


def graph_def(found: Found) -> Any:
    """The GraphDef of a "graphdef" or "savedmodel". Callers share it and must not change it."""
    if found.format == "savedmodel":
        return meta_graph(found).graph_def
    require("tensorflow", "tensorflow")
    from tensorflow.core.framework.graph_pb2 import GraphDef

    return _parse(found.path, GraphDef)


def meta_graph(found: Found) -> Any:
    """The MetaGraphDef of a SavedModel that is meant for serving. It is shared, too."""
    require("tensorflow", "tensorflow")
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    graphs = _parse(found.path, SavedModel).meta_graphs
    if not graphs:
        raise InvalidModel("the SavedModel holds no graph")
    tagged = [(set(graph.meta_info_def.tags), graph) for graph in graphs]
    return min(tagged, key=lambda pair: ("serve" not in pair[0], len(pair[0])))[1]


def siblings(found: Found) -> Upload:
    """The files in and below the folder of the model's head, by their names from there."""
    prefix = posixpath.join(posixpath.dirname(found.name), "")
    return {
        n.removeprefix(prefix): path for n, path in found.upload.items() if n.startswith(prefix)
    }


def lay_out(found: Found, scratch: Path) -> Path:
    """A folder in `scratch` with a SavedModel's `variables/` and `assets/`. It is made once."""
    folder = scratch / "saved_model"
    if folder.exists():
        return folder
    folder.mkdir()
    for name, path in siblings(found).items():
        # Parts of a multipart upload have lost their folders.
        name = re.sub(r"^(?=variables\.[^/]*$)", "variables/", name)
        if name.startswith(("variables/", "assets/")):
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
            except (OSError, ValueError):
                shutil.rmtree(folder)
                raise InvalidModel(f"{name!r} in the archive cannot be unpacked") from None
    return folder


def is_hdf5(found: Found) -> bool:
    """Whether a Keras model is one `.h5` file. Otherwise `siblings` has the rest of it."""
    return head_of(found.path).startswith(b"\x89HDF")


def keras_config(found: Found) -> dict[str, Any]:
    """The architecture: `class_name`, and `config` with the layers."""
    text = hdf5_attribute(found, "model_config") if is_hdf5(found) else found.path.read_bytes()
    if text is None:
        raise UnknownFormat(
            "the upload is an HDF5 file with no model in it, such as Keras's save_weights writes; "
            'load the weights into their model and upload the file from model.save("model.keras")'
        )
    try:
        config = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidModel(f"the Keras model's config is not JSON: {error}") from None
    if not isinstance(config, dict) or "class_name" not in config:
        raise InvalidModel("the Keras model's config names no class")
    return config


def hdf5_attribute(found: Found, name: str) -> Any:
    require("tensorflow", "h5py")
    import h5py

    try:
        with h5py.File(found.path) as file:
            value = file.attrs.get(name)
    except OSError:
        raise InvalidModel(
            "the HDF5 file is cut short or damaged; download or save it again"
        ) from None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@cache
def _parse(path: Path, message: Any) -> Any:
    kind = message.DESCRIPTOR.name
    try:
        if re.match(TEXT_PROTO, head_of(path)):
            return text_format.Parse(path.read_text(encoding="utf-8-sig"), message())
        return message.FromString(path.read_bytes())
    except DecodeError:
        raise InvalidModel(
            f"the file starts like a {kind} but is cut short or damaged; export it again"
        ) from None
    except (text_format.Error, ValueError, RecursionError) as error:
        raise InvalidModel(f"the {kind}'s text does not parse: {str(error)[:1000]}") from None
