"""What TorchScript and exported programs have in common, once they have been read."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.runtimes.torch.calls import Interface, datatype_of
from tensorkiln.tensors import TensorSpec


@dataclass(frozen=True)
class Subject:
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


def float_type(weights: Iterable[Any]) -> str:
    """The type that most of the weights have."""
    counts: Counter[Any] = Counter()
    for weight in weights:
        if weight.is_floating_point() and weight.dim():
            counts[weight.dtype] += weight.numel()
    return next((datatype_of(dtype) for dtype, _ in counts.most_common()), "FP32")
