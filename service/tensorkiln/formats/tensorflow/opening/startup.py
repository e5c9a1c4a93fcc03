"""What the loader of a SavedModel runs before any call: the restore, and the tables' set-up."""

import posixpath
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef, MetaGraphDef

from tensorkiln.errors import InvalidModel, listing
from tensorkiln.formats import refusals
from tensorkiln.formats.tensorflow import walk
from tensorkiln.formats.tensorflow.read import CHECKPOINT

_MAIN_OP = "saved_model_main_op"
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")


@dataclass(frozen=True)
class Startup:
    meta: Any
    """A MetaGraphDef that states only this."""
    roots: list[str]
    own_files: list[str]
    """The nodes that are fed the names of files."""


def startup_of(meta: Any, folder: Path) -> Startup:
    assets = _assets(meta)
    kept = MetaGraphDef(asset_file_def=assets)
    fed = [asset.tensor_info.name for asset in assets]
    roots = _main_op(meta)
    if roots:
        kept.collection_def[_MAIN_OP].node_list.value[:] = roots
    if has_checkpoint(meta, folder):
        kept.saver_def.CopyFrom(meta.saver_def)
        roots.append(meta.saver_def.restore_op_name)
        fed.append(meta.saver_def.filename_tensor_name)
    return Startup(kept, roots + fed, [walk.producer(name) for name in fed])


def has_checkpoint(meta: Any, folder: Path) -> bool:
    return meta.HasField("saver_def") and (folder / f"{CHECKPOINT}.index").exists()


def require_values(graph: Any, outputs: list[str], startup: Startup) -> None:
    """Refuse a graph with variables that nothing sets."""
    set_up = walk.by_name(walk.needed_by(startup.roots, graph.node))
    used = walk.needed_by(outputs, graph.node)
    if unset := [node.name for node in used if node.op in _VARIABLES and node.name not in set_up]:
        raise InvalidModel(
            f"the upload has no values for the variables {listing(unset, 5)}; freeze a GraphDef "
            "first, and upload a SavedModel as a zip of its whole folder, variables/ included",
            unset,
        )


def _main_op(meta: Any) -> list[str]:
    if "__saved_model_init_op" in meta.signature_def:
        return [info.name for info in meta.signature_def["__saved_model_init_op"].outputs.values()]
    keys = (key for key in (_MAIN_OP, "legacy_init_op") if key in meta.collection_def)
    return next((list(meta.collection_def[key].node_list.value) for key in keys), [])


def _assets(meta: Any) -> list[Any]:
    assets = list(meta.asset_file_def)
    if not assets and "saved_model_assets" in meta.collection_def:
        packed = meta.collection_def["saved_model_assets"].any_list.value
        try:
            assets = [AssetFileDef.FromString(each.value) for each in packed]
        except DecodeError:
            raise InvalidModel("the SavedModel's list of assets is damaged") from None
    for asset in assets:
        if posixpath.normpath(asset.filename).partition("/")[0] in ("", ".."):
            raise refusals.unsafe(f"the asset {asset.filename!r}", "reaches outside the model")
    return assets
