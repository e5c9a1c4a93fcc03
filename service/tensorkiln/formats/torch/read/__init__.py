"""Loads an upload as PyTorch's own object, on the CPU and otherwise as it was saved."""

import re
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tensorkiln.errors import CompileError, InvalidModel, MissingInput, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Found
from tensorkiln.formats.torch.read.program import load_program
from tensorkiln.runtimes.torch import explain

_UNKNOWN_OP = re.compile(r"(?:Unknown builtin op: |failed to resolve torch\.ops\.)([\w:.]*\w)")
_UNKNOWN_VALUE = re.compile(r"Cannot find a variable with name '(.*?)'")


def read(found: Found) -> Any:
    """By `found.parsed`: a `ScriptModule`, a `torch.Graph` or an `ExportedProgram`."""
    with refusing("load the model"):
        if found.parsed == "ir":
            return torch._C.parse_ir(found.path.read_text("utf-8-sig"))
        if found.parsed == "script":
            return torch.jit.load(found.path, map_location="cpu")
        return load_program(found.path)


def refusing(action: str) -> AbstractContextManager[None]:
    return refusals.diagnosed(partial(_diagnose, action))


def _diagnose(action: str, error: Exception) -> CompileError:
    text = f"{error} {error.__cause__}"
    if op := _UNKNOWN_OP.search(text):
        return UnsupportedOp(
            f"the model uses {op[1]}, which is not part of PyTorch {torch.__version__}; export "
            "it to ONNX where that op is installed, and upload that"
        )
    if value := _UNKNOWN_VALUE.search(text):
        return MissingInput(f"the graph reads %{value[1]}, which no earlier line defines")
    return InvalidModel(f"PyTorch cannot {action}: {explain(error)}")
