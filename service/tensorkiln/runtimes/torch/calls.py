"""Between named arrays and the nested Python values that a PyTorch model takes and gives."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np
import torch

from tensorkiln.errors import InferenceFailed
from tensorkiln.tensors import DATATYPES, DTYPES, Array, Tensors

Route: TypeAlias = tuple[int | str, ...]
"""The indexes and keys that lead to a leaf of a nested value."""

_BF16 = DTYPES["BF16"]
_PYTHON_TYPES = {bool: np.bool_, int: np.int64, float: np.float64, str: object}


class Argument(msgspec.Struct, frozen=True):
    form: Literal["tensor", "python", "rows", "tuple", "list", "dict", "default"]
    """`python` is a number, a string or a list of them; `rows` is a list of tensors, stacked."""
    name: str = ""
    parts: dict[str, "Argument"] = {}
    optional: bool = False

    def leaves(self) -> Iterator["Argument"]:
        if self.name:
            yield self
        for part in self.parts.values():
            yield from part.leaves()

    def build(self, inputs: Tensors, device: str, default: Any = None) -> Any:
        if self.optional and not any(leaf.name in inputs for leaf in self.leaves()):
            return default
        if not self.name:
            parts = {key: part.build(inputs, device) for key, part in self.parts.items()}
            if self.form == "dict":
                return parts
            return tuple(parts.values()) if self.form == "tuple" else list(parts.values())
        if self.name not in inputs:
            raise InferenceFailed(f"{self.name!r} is part of the same argument, so send it too")
        if self.form == "python":
            return inputs[self.name].tolist()
        tensor = to_tensor(inputs[self.name]).to(device)
        return list(tensor) if self.form == "rows" else tensor


class Interface(msgspec.Struct, frozen=True):
    method: str | None
    """None for an exported program."""
    arguments: list[Argument]
    stacked: bool = False
    """Lists in the result vary in length, so each is served as one tensor."""
    results: list[str] = []
    outputs: list[str] = []
    """Those of the results that are served."""


def leaves_of(value: Any, stacked: bool = False, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    if isinstance(value, Mapping):
        items: Any = ((str(key), part) for key, part in value.items())
    elif isinstance(value, tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif isinstance(value, list) and not _is_one_tensor(value, stacked):
        items = enumerate(value)
    else:
        if value is not None:
            yield route, value
        return
    for key, part in items:
        yield from leaves_of(part, stacked, (*route, key))


def name_results(routes: list[Route]) -> list[str]:
    """By the keys that lead to each, or else by position."""
    names = []
    for position, route in enumerate(routes):
        keyed = next((route[i:] for i, key in enumerate(route) if isinstance(key, str)), None)
        names.append("_".join(map(str, keyed or ("output", position))))
    counts = Counter(names)
    return [
        name if counts[name] == 1 else "_".join(map(str, ("output", *route)))
        for name, route in zip(names, routes, strict=True)
    ]


def to_tensor(array: Array) -> Any:
    if array.dtype == _BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(value: Any) -> Array:
    """A copy, since a result may be a view of the model's own tensors."""
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        value = torch.stack(value)
    if not isinstance(value, torch.Tensor):
        first = next(iter(value), 0.0) if isinstance(value, list) else value
        if type(first) not in _PYTHON_TYPES:
            raise TypeError(f"the protocol cannot carry a result of type {type(first).__name__}")
        return np.array(value, _PYTHON_TYPES[type(first)])
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    tensor = (value.dequantize() if value.is_quantized else value.to_dense()).detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.array(tensor.view(torch.int16).numpy(), order="C").view(_BF16)
    return np.array(tensor.numpy(force=True), order="C")


def datatype_of(dtype: Any) -> str:
    return DATATYPES[to_array(torch.empty(0, dtype=dtype)).dtype]


def _is_one_tensor(items: list[Any], stacked: bool) -> bool:
    kinds = (*_PYTHON_TYPES, torch.Tensor) if stacked else tuple(_PYTHON_TYPES)
    return all(isinstance(item, kinds) for item in items)
