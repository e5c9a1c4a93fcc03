"""Loads an upload as PyTorch's own object, on the CPU and otherwise as it was saved."""

from typing import Any

import torch

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Found


def read(found: Found) -> Any:
    """By `found.parsed`: a `ScriptModule`, a `torch.Graph` or an `ExportedProgram`."""
    try:
        if found.parsed == "ir":
            return torch._C.parse_ir(found.path.read_text("utf-8-sig"))
        if found.parsed == "script":
            return torch.jit.load(found.path, map_location="cpu")
        with found.path.open("rb") as file:
            return torch.export.load(file)
    except MemoryError:
        raise
    except Exception as error:
        raise InvalidModel(f"PyTorch cannot load the model: {error}") from None
