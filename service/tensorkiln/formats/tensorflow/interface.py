"""What a model takes and gives, for each of TensorFlow's formats."""

import difflib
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


def no_such_output(name: str, own: Collection[str], inner: Collection[str] = ()) -> InvalidModel:
    alike = difflib.get_close_matches(name, inner, n=5, cutoff=0.4)
    return InvalidModel(
        f"output={name!r} is no tensor of the model; try {listing(dict.fromkeys([*own, *alike]))}"
    )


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


def narrow(own: Sequence[TensorSpec], stated: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    specs = {spec.name: spec for spec in own}
    for spec in stated:
        if spec.name not in specs:
            raise InvalidModel(f"input={spec.name!r} is none of the inputs: {listing(specs)}")
        declared = specs[spec.name]
        assert spec.shape is not None
        sizes = zip(spec.shape, declared.shape or spec.shape, strict=False)
        shape = tuple(fixed if size == FREE else size for size, fixed in sizes)
        fits = len(shape) == len(spec.shape) and declared.admits(shape)
        if spec.datatype != declared.datatype or not fits:
            raise InvalidModel(
                f"input={spec.name!r} says {spec}, but the model declares {declared}; "
                "input= can only narrow that"
            )
        specs[spec.name] = declared.model_copy(update={"shape": shape})
    return tuple(specs.values())
