"""What a model takes and gives, for each of TensorFlow's formats."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import InvalidModel, UnsupportedOp, listing
from tensorkiln.tensors import DATATYPES, FREE, TensorSpec

DEFAULT_SIGNATURE = "serving_default"


def choose_signature(names: Collection[str], asked: str | None) -> str:
    if asked is None and len(names) == 1:
        return next(iter(names))
    if (name := asked or DEFAULT_SIGNATURE) not in names:
        choice = listing(sorted(names))
        raise InvalidModel(f"the model has no signature {name!r}; signature= may be {choice}")
    return name


def spec_of(name: str, dtype: Any, shape: Sequence[int | None] | None) -> TensorSpec:
    """`dtype` is TensorFlow's."""
    plain = dtype.is_numpy_compatible and not dtype.is_quantized
    if not plain or np.dtype(dtype.as_numpy_dtype) not in DATATYPES:
        raise UnsupportedOp(
            f"{name!r} is of a kind that the protocol cannot carry ({dtype.name}); export the "
            "model with plain tensors at its ends, or choose others with output="
        )
    sizes = None if shape is None else tuple(FREE if size is None else size for size in shape)
    return TensorSpec(name=name, datatype=DATATYPES[np.dtype(dtype.as_numpy_dtype)], shape=sizes)
