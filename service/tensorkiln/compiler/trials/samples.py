"""Reads the user's real inputs: an `.npz` keyed by input name, cases stacked on the first axis."""

from pathlib import Path

import numpy as np

from tensorkiln.errors import InvalidModel, listing
from tensorkiln.formats.archives import DAMAGE
from tensorkiln.tensors import (
    FLOATS,
    FREE,
    Array,
    Signature,
    Tensors,
    TensorSpec,
    as_string,
    map_strings,
)


def read_arrays(path: Path) -> Tensors:
    try:
        with np.load(path) as archive:
            return dict(archive)
    except (TypeError, *DAMAGE):
        raise InvalidModel(
            "samples is not an .npz of plain arrays; write it with numpy.savez(file, NAME=array), "
            "with text as str arrays rather than objects"
        ) from None


def split_samples(arrays: Tensors, signature: Signature, rows: int) -> list[Tensors]:
    """Into cases of so many rows, where the model leaves their number free."""
    specs = {spec.name: spec for spec in signature.inputs}
    if not {spec.name for spec in signature.required} <= arrays.keys() <= specs.keys():
        raise InvalidModel(f"samples holds {listing(arrays)}, but the inputs are {listing(specs)}")

    columns = {
        name: _split(_convert(array, specs[name]), specs[name], rows)
        for name, array in arrays.items()
        if not specs[name].unused
    }
    count = max(map(len, columns.values()), default=0)
    if any(len(cases) not in (1, count) for cases in columns.values()):
        shapes = ", ".join(f"{name!r} is {list(arrays[name].shape)}" for name in columns)
        raise InvalidModel(f"the arrays in samples hold different numbers of cases: {shapes}")
    # An input that is given once, such as a sample rate, goes with every case.
    return [{name: cases[i % len(cases)] for name, cases in columns.items()} for i in range(count)]


def _convert(array: Array, spec: TensorSpec) -> Array:
    if spec.datatype == "BYTES" and array.dtype.kind in "US":
        return map_strings(as_string, array) if array.dtype.kind == "S" else array.astype(object)
    if spec.datatype != "BYTES" and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(spec.dtype)
        if spec.datatype in FLOATS or np.array_equal(converted, array):
            return converted
    raise InvalidModel(f"samples gives {spec.name!r} as {array.dtype}, which does not fit {spec}")


def _split(array: Array, spec: TensorSpec, rows: int) -> list[Array]:
    if array.size and spec.shape and spec.admits((spec.shape[0], *array.shape[1:])) and array.ndim:
        rows = rows if spec.shape[0] == FREE else spec.shape[0]
        cases = [array[start : start + rows] for start in range(0, len(array), rows)]
    elif array.ndim and not spec.admits(array.shape):
        cases = [np.asarray(case, spec.dtype) for case in array]
    else:
        cases = [array]
    if not cases or not all(spec.admits(case.shape) for case in cases):
        raise InvalidModel(
            f"samples gives {spec.name!r} the shape {list(array.shape)}, which is not a stack of "
            f"cases for {spec}"
        )
    return cases
