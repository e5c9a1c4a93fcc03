"""Reads the types and shapes that a module was traced with. Their values are not stored."""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

_RECORD = "traced_inputs.pkl"


def traced_inputs(path: Path) -> list[Any]:
    """The arguments of `forward`, or none where the archive has no readable record of them."""
    archive = torch._C.PyTorchFileReader(str(path))
    if not archive.has_record(_RECORD):
        return []
    try:
        return list(_Reader(io.BytesIO(archive.get_record(_RECORD))).load()["forward"])
    # They are only a hint: the shapes can still be found by trial.
    except Exception:
        return []


class _Reader(pickle.Unpickler):
    """Builds containers and empty tensors, and calls nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _, shape, *__: torch.empty(shape, dtype=dtype, device="meta")
        if module == "torch.jit._pickle":
            return lambda container, *_: container
        return {"OrderedDict": OrderedDict}[name]

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]
