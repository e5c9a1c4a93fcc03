"""Loads a `.pt2` archive without the GPU, the Python classes or the pickles of its author."""

import io
import json
import os
import pickle
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tensorkiln.errors import UnsafeModel
from tensorkiln.formats.archives import zip_pieces

_OWN_CONTAINERS = ("builtins.", "collections.OrderedDict", "torch.")
# Sizes are sympy expressions, which the loader evaluates as Python.
_EXPRESSION = re.compile(r"(?:'[\w.+-]*'|\d+\.\d+|[\w\s(),=<>!&|~+*/%-])*")
_CALLED = re.compile(r"\b([a-z_]\w*)\s*\(")
_FUNCTIONS = {"floor", "ceiling", "sqrt"}
# So are guards. Only those are kept that are arithmetic on the sizes of inputs.
_SIZE = r"L(?:\['\w+'\]|\[\d+\])+\.size\(\)\[\d+\]"
_GUARD = re.compile(rf"(?:{_SIZE}|\b(?:and|or|not|min|max)\b|[\d (),=<>!+*/%-])+")


def load_program(path: Path) -> Any:
    # Slow to import. Unlike `torch.export.load`, it lets the cause of a failure out.
    from torch.export.pt2_archive._package import load_pt2

    with (
        tempfile.TemporaryFile() as file,
        patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
    ):
        try:
            is_current = _rewrite(path, file)
            file.seek(0)
            if not is_current:
                return torch.export.load(file)
            return next(iter(load_pt2(file).exported_programs.values()))
        except pickle.UnpicklingError as error:
            name = re.search(r"GLOBAL (\S+)", str(error))
            raise UnsafeModel(
                f"the archive holds a pickled Python object ({name[1] if name else 'unnamed'}); "
                "export the model with plain tensors as its weights and inputs"
            ) from None


def _rewrite(path: Path, file: Any) -> bool:
    """Return whether the archive has the layout of PyTorch 2.8 and later."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as target:
        for member in source.infolist():
            name, pieces = member.filename, zip_pieces(source, member)
            with target.open(name, "w", force_zip64=True) as new:
                if re.search(r"(/models/.*|_config|exported_program)\.json$", name):
                    record = json.loads(b"".join(pieces), object_hook=_portable)
                    new.write(json.dumps(record).encode())
                elif "sample_inputs/" in name and member.file_size:
                    torch.save(torch.load(io.BytesIO(b"".join(pieces)), map_location="cpu"), new)
                else:
                    new.writelines(pieces)
        return any(name.endswith("archive_format") for name in source.namelist())


def _portable(record: dict[str, Any]) -> dict[str, Any]:
    if record.keys() == {"type", "index"}:
        return {"type": "cpu", "index": None}
    expression = record.get("expr_str", "")
    if not _EXPRESSION.fullmatch(expression) or {*_CALLED.findall(expression)} - _FUNCTIONS:
        raise UnsafeModel(
            f"the archive holds Python code where a size belongs: {expression[:80]!r}"
        )
    if "guards_code" in record:
        record["guards_code"] = list(filter(_GUARD.fullmatch, record["guards_code"]))
    if record.get("out_spec") and "in_spec" in record:
        record["out_spec"] = json.dumps(json.loads(record["out_spec"], object_hook=_as_builtin))
    return record


def _as_builtin(node: dict[str, Any]) -> dict[str, Any]:
    """A dict or a tuple in place of a result class, such as those of Hugging Face's models."""
    if "children_spec" not in node or (node["type"] or "builtins.").startswith(_OWN_CONTAINERS):
        return node
    keys = json.loads(node["context"]) if node["context"].startswith("[") else []
    keys = keys[0] if keys and isinstance(keys[0], list) else keys
    if len(keys) == len(node["children_spec"]) and all(isinstance(key, str) for key in keys):
        return node | {"type": "builtins.dict", "context": json.dumps(keys)}
    return node | {"type": "builtins.tuple", "context": "null"}
