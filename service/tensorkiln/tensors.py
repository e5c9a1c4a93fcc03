"""Datatypes, tensors and the signature of a model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]

FREE = -1
_ESCAPE = "surrogateescape"

# BYTES tensors are object arrays of `str`. On TensorFlow, what is not UTF-8 stays `bytes`.
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})


class TensorSpec(BaseModel, frozen=True):
    name: str
    datatype: str
    shape: Shape | None
    """`FREE` marks a free dimension; None is any rank."""
    optional: bool = False
    unused: bool = False
    """No served output needs this input, so it is accepted and dropped."""
    natural: bool = False
    """Ids that the original refuses below 0, where an ONNX engine would count from the end."""
    labels: tuple[str, ...] | tuple[int, ...] | None = None
    """The class of each column, where the model names them."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.datatype]

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(own in (FREE, size) for own, size in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return f"{self.datatype} {'of any shape' if self.shape is None else list(self.shape)}"


class Signature(BaseModel, frozen=True):
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def required(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.inputs if not spec.optional)


def as_string(data: bytes) -> str | bytes:
    """A value of a BYTES tensor: text, if it can be."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def map_strings(convert: Callable[[Any], str | bytes], array: Array) -> Array:
    return np.array([*map(convert, array.ravel().tolist())], object).reshape(array.shape)


def copied(inputs: Tensors) -> Tensors:
    """A model may write into its inputs."""
    return {name: array.copy() for name, array in inputs.items()}


def save_inputs(path: Path, inputs: Tensors, signature: Signature) -> None:
    """Write the required inputs as an `.npz`, in types that need no pickle."""
    np.savez(path, *(_stored(inputs[spec.name], spec) for spec in signature.required))


def load_inputs(path: Path, signature: Signature) -> Tensors:
    with np.load(path) as saved:
        pairs = zip(signature.required, saved.values(), strict=True)
        return {spec.name: _restored(array, spec) for spec, array in pairs}


def _stored(array: Array, spec: TensorSpec) -> Array:
    if spec.datatype != "BYTES":
        return array.astype(np.float32 if spec.datatype == "BF16" else spec.dtype)
    escaped = map_strings(lambda s: s if isinstance(s, str) else s.decode(errors=_ESCAPE), array)
    return escaped.astype(np.str_)


def _restored(array: Array, spec: TensorSpec) -> Array:
    if spec.datatype != "BYTES":
        return array.astype(spec.dtype)
    return map_strings(lambda text: as_string(text.encode(errors=_ESCAPE)), array)
