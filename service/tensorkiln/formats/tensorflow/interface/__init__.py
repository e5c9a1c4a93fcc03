"""What a model takes and gives, for each of TensorFlow's formats."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.errors import InvalidModel, listing
from tensorkiln.formats import refusals
from tensorkiln.tensors import DATATYPES, DTYPES, Shape, TensorSpec

DEFAULT_SIGNATURE = "serving_default"


def choose_signature(names: Collection[str], asked: str | None) -> str:
    if asked is None and len(names) == 1:
        return next(iter(names))
    if (name := asked or DEFAULT_SIGNATURE) not in names:
        choice = listing(sorted(names))
        raise InvalidModel(f"the model has no signature {name!r}; signature= may be {choice}")
    return name


def spec_of(name: str, datatype: str | None, shape: Shape | None) -> TensorSpec:
    if datatype not in DTYPES:
        remedy = "export the model with plain tensors at its ends, or choose others with output="
        raise refusals.cannot_carry(repr(name), str(datatype).lower(), remedy)
    return TensorSpec(name=name, datatype=datatype, shape=shape)


def datatype_of(dtype: Any) -> str | None:
    with suppress(TypeError):
        base = tf.as_dtype(dtype).base_dtype
        if base.is_numpy_compatible and np.dtype(base.as_numpy_dtype) in DATATYPES:
            return DATATYPES[np.dtype(base.as_numpy_dtype)]
        return str(base.name).upper()
    return None


def shape_of(proto: Any) -> Shape | None:
    """Of a TensorShapeProto, which also has -1 for a free size."""
    return None if proto.unknown_rank else tuple(dim.size for dim in proto.dim)
