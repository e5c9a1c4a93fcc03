"""Loads the `checkpoint` part as data: tensors, numbers and containers, and no code."""

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorkiln.errors import InvalidModel, UnsafeModel
from tensorkiln.formats.unpack import head_of
from tensorkiln.tensors import DTYPES, Array

REMEDY = "send what torch.save({'optimizer': optimizer.state_dict()}, path) writes"

_DEEPEST = 4


def load(path: Path) -> object:
    try:
        with torch.serialization.safe_globals(_plain_data()):
            return torch.load(path, "cpu", weights_only=True, mmap=head_of(path).startswith(b"PK"))
    except MemoryError:
        raise
    except Exception as error:
        named = re.search(r"GLOBAL (\S{1,200})", str(error))
        if named and isinstance(error, pickle.UnpicklingError):
            raise UnsafeModel(
                f"the 'checkpoint' part refers to the Python object {named[1]!r}, and loading that "
                f"could run code; {REMEDY}"
            ) from None
        raise InvalidModel(
            "the 'checkpoint' part is cut short or damaged, or was saved with a pickle_protocol "
            f"that cannot be loaded safely; {REMEDY}"
        ) from None


def mappings_in(root: object) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """The dictionaries near the top, each once, with the path of keys that leads to it."""
    level: list[tuple[str, object]] = [("", root)]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        below: list[tuple[str, object]] = []
        for path, value in level:
            if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, Mapping):
                    yield path, value
                items = value.items() if isinstance(value, Mapping) else enumerate(value)
                below += ((f"{path}{key}/", child) for key, child in items)
        level = below


def array_of(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        return array_of(tensor.view(torch.int16)).view(DTYPES["BF16"])
    return np.asarray(tensor.numpy(force=True))


def _plain_data() -> list[Any]:
    """What training scripts commonly save beside the tensors: their flags, and NumPy scores."""
    rebuilders = [np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]]
    as_numpy_1 = [(each, f"numpy.core.multiarray.{each.__name__}") for each in rebuilders]  # type: ignore[union-attr]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    return [argparse.Namespace, np.dtype, np.ndarray, *rebuilders, *as_numpy_1, *dtypes]
