"""What TorchScript and exported programs have in common, once they have been read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.formats.precision import commonest_precision
from tensorkiln.formats.torch.interface import type_name
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.runtimes.torch.calls import Interface
from tensorkiln.tensors import TensorSpec


@dataclass(frozen=True)
class Prepared:
    model: Any
    interface: Interface
    """As yet without results."""
    ports: list[Port]
    ops: set[str]
    floats: str
    save: Callable[[Path, dict[str, str]], None]
    """Takes the path, and the extra files to put in the archive."""
    declared_results: Callable[[], list[TensorSpec]]
    """For a model that no trial could run."""
    blocker: str | None = None
    """Why no conversion would be true to it."""
    asserted_sizes: set[int] | None = None
    """None if it has no asserts for an exporter to drop."""


def float_type(weights: Iterable[Any]) -> str:
    """The datatype that most of the weights have."""
    floats = (each for each in weights if each.is_floating_point() and each.dim())
    return commonest_precision((type_name(each.dtype), each.numel()) for each in floats).upper()
