"""ONNX as users have it, made into one sorted, named model that this runtime can load."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from tensorkiln.documents import MODEL_FILE, Device, Options
from tensorkiln.errors import InvalidModel, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.onnx import effects, interface, repairs, validate, weights
from tensorkiln.formats.onnx.repairs import integers, opsets, reductions
from tensorkiln.formats.original import Context
from tensorkiln.formats.unpack import Upload
from tensorkiln.runtimes.ort import OrtEngine, explain
from tensorkiln.tensors import Signature


@dataclass(frozen=True)
class Imported:
    model: onnx.ModelProto
    folder: Path
    """Holds the model and, in a file beside it, its weights."""
    signature: Signature
    reference: OrtEngine
    """The model with no optimization at all."""


def import_onnx(
    model: onnx.ModelProto,
    name: str,
    upload: Upload,
    context: Context,
    converted_from: str | None = None,
) -> Imported:
    """Takes over `model`, which came from `upload[name]`. `converted_from` names a framework."""
    folder = Path(tempfile.mkdtemp(dir=context.folder))
    labels = _normalize(model, name, upload, context.options, folder)
    if converted_from:
        reductions.match_framework(model, converted_from)
    return _load(model, labels, folder, context.device, context.cores)


def _normalize(
    model: onnx.ModelProto, name: str, upload: Upload, options: Options, folder: Path
) -> repairs.Labels:
    effects.refuse_unsafe(model)
    weights.gather(model, name, upload, folder)
    repairs.name_nodes(model)
    validate.check_structure(model)
    callers = validate.callers_of_unknown_ops(model)
    repairs.flatten(model)
    labels = repairs.unwrap_zip_maps(model)
    interface.state_inputs(model, options.stated_inputs())
    interface.choose_outputs(model, options.output)
    validate.check_ops(model, callers)
    opsets.fit_to_runtime(model)
    repairs.pin_locale(model)
    repairs.name_nodes(model)
    integers.mend_wide_integers(model)
    return labels


def _load(
    model: onnx.ModelProto, labels: repairs.Labels, folder: Path, device: Device, threads: int
) -> Imported:
    """Let the runtime judge the types and shapes of a normalized model."""
    unused = interface.drop_unused_inputs(model)
    (folder / MODEL_FILE).write_bytes(interface.without_output_shapes(model).SerializeToString())
    try:
        reference = _open(folder, "cpu", threads)
    except UnsupportedOp:
        # Some ops, and some of their types, exist on the GPU only.
        if device == "cpu":
            raise
        reference = _open(folder, device, threads)
    interface.type_outputs(model, reference.session)
    return Imported(model, folder, interface.signature_of(model, unused, labels), reference)


def _open(folder: Path, device: Device, threads: int) -> OrtEngine:
    with refusals.diagnosed(_diagnose):
        return OrtEngine(folder, device, threads)


def _diagnose(error: Exception) -> Exception:
    if "bad_alloc" in str(error):
        return MemoryError()
    marks = ("NOT_IMPLEMENTED", "not a registered function", "No Op registered")
    kind = UnsupportedOp if any(mark in str(error) for mark in marks) else InvalidModel
    return kind(f"ONNX Runtime cannot load the model: {explain(error)}")
