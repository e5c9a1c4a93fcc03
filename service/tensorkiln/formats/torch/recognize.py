"""Tells apart the things that PyTorch saves, without unpickling any."""

import re
import zipfile
from itertools import chain, islice
from pathlib import Path
from typing import Literal, TypeAlias

from tensorkiln.errors import CompileError, UnknownFormat, UnsafeModel
from tensorkiln.formats import refusals
from tensorkiln.formats.archives import DAMAGE, ZIP, zip_pieces
from tensorkiln.formats.original import Found
from tensorkiln.formats.unpack import PREAMBLE, Upload, head_of

Kind: TypeAlias = Literal["script", "ir", "program", "weights", "module", "compiled"]

_FORMATS: dict[Kind, str] = {"script": "torchscript", "ir": "torchscript", "program": "pt2"}

_IR = re.compile(PREAMBLE + rb"graph\s*\(\s*[%)]")
# What `torch.save` began with before it wrote zip archives.
_BARE_PICKLE = re.compile(rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8", re.S)
_PICKLE_HEAD = 1 << 16
_EXPORT = (
    "build the model in Python, then upload what torch.export.save(torch.export.export(model, "
    "example_inputs), 'model.pt2') or torch.jit.trace(model, example_inputs).save('model.pt') "
    "writes"
)


def recognize(upload: Upload) -> Found | None:
    """`Found.parsed` is the `Kind` of the file."""
    every = {name: kind for name, path in upload.items() if (kind := kind_of(path))}
    models = {name: kind for name, kind in every.items() if kind in _FORMATS}
    if len(models) > 1:
        raise refusals.several_models(models)
    for name, kind in models.items():
        return Found("torch", _FORMATS[kind], upload, name, kind)
    for name, kind in every.items():
        raise _refusal(repr(name) if len(upload) > 1 else "the upload", kind)
    return None


def kind_of(path: Path) -> Kind | None:
    head = head_of(path)
    if _IR.match(head):
        return "ir"
    if _BARE_PICKLE.match(head):
        return _pickled(head)
    if not re.match(ZIP, head):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            return _archived(archive)
    # Unpacking reports the damage.
    except DAMAGE:
        return None


def _refusal(subject: str, kind: Kind) -> CompileError:
    if kind == "compiled":
        return UnsafeModel(
            f"{subject} is an AOTInductor package, which holds machine code; upload what "
            "torch.export.save writes instead"
        )
    what = (
        "a pickled PyTorch module (torch.save(model)), which needs its Python classes to run"
        if kind == "module"
        else "a PyTorch checkpoint or state_dict, which holds weights but no graph"
    )
    return UnknownFormat(f"{subject} is {what}; {_EXPORT}")


def _archived(archive: zipfile.ZipFile) -> Kind | None:
    # Everything lies in one folder, named after the file as it was first saved.
    members = {name.partition("/")[2] or name: name for name in archive.namelist()}
    if any(name.startswith("data/aotinductor/") for name in members):
        return "compiled"
    if members.keys() & {"archive_format", "serialized_exported_program.json"}:
        return "program"
    if members.keys() & {"constants.pkl", "model.json"} and any(
        name.startswith("code/") for name in members
    ):
        return "script"
    if "data.pkl" in members:
        pieces = zip_pieces(archive, archive.getinfo(members["data.pkl"]))
        return _pickled(bytes(islice(chain.from_iterable(pieces), _PICKLE_HEAD)))
    return None


def _pickled(head: bytes) -> Kind:
    return "module" if b"_parameters" in head and b"_buffers" in head else "weights"
