"""Reads a GraphDef or a SavedModel as it is: nothing here judges it or runs any of it."""

import posixpath
import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Found
from tensorkiln.formats.tensorflow.recognize import TEXT_PROTO
from tensorkiln.formats.unpack import Upload, head_of

CHECKPOINT = "variables/variables"
"""Within the folder of `lay_out`."""
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
"""The key under which a checkpoint of TensorFlow 2 says which objects owned its variables."""


def graph_def(found: Found) -> Any:
    """The GraphDef of a "graphdef" or "savedmodel". Callers share it and must not change it."""
    if found.format == "savedmodel":
        return meta_graph(found).graph_def
    return _parse(found.path, GraphDef)


def meta_graph(found: Found) -> Any:
    """The MetaGraphDef of a SavedModel that is meant for serving. It is shared, too."""
    graphs = _parse(found.path, SavedModel).meta_graphs
    if not graphs:
        raise InvalidModel("the SavedModel holds no graph")
    tagged = [(set(graph.meta_info_def.tags), graph) for graph in graphs]
    return min(tagged, key=lambda pair: ("serve" not in pair[0], len(pair[0])))[1]


def signatures(meta: Any) -> dict[str, Any]:
    """Less those by which TensorFlow starts the model up."""
    return {name: each for name, each in meta.signature_def.items() if name[:2] != "__"}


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
