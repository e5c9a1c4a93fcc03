"""Tensors as JSON values. Nothing is coerced: a value fits its datatype or is refused.

Functions here raise `ValueError` with the fault; the caller adds the tensor's name.
"""

import itertools
import json
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from tensorkiln.errors import InvalidRequest
from tensorkiln.tensors import DATATYPES, DTYPES, FLOATS, Array, Shape, Tensors

_LONG_REPLY = 4096
# Past this a float no longer tells which integer was meant.
_EXACT_IN_FLOAT = 2**53
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


class TensorReader:
    """Makes arrays of one datatype and shape. It is worth keeping between requests."""

    def __init__(self, datatype: str, shape: Shape) -> None:
        self.datatype, self.shape, self.count = datatype, shape, math.prod(shape)
        self.dtype = DTYPES[datatype]
        self._floating = datatype in FLOATS
        self._native = float if self._floating else {"BOOL": bool, "BYTES": str}.get(datatype, int)
        self._only_native = {self._native}
        # struct refuses what is out of range, where NumPy would wrap it or make it infinite.
        self._format = f"{self.count}{self.dtype.char}"
        if self._floating:
            self._format = "=" + self._format
        self._packs = datatype not in ("BF16", "BYTES")

    def read(self, data: Any) -> Array:
        """`data` is flat, nested in the tensor's shape, or already an array of wide numbers."""
        if type(data) is list:
            if self._packs and len(data) == self.count and {*map(type, data)} == self._only_native:
                try:
                    return np.ndarray(self.shape, self.dtype, struct.pack(self._format, *data))
                except (struct.error, OverflowError):
                    pass
            values = self.flatten(data)
        elif isinstance(data, np.ndarray):
            return self._narrow(data)
        else:
            values = [data]
        self._check_count(len(values))
        if not {*map(type, values)} <= ({float, int} if self._floating else self._only_native):
            values = [self._convert(value, index) for index, value in enumerate(values)]
        if self._native is str:
            _check_text(values)
        elif self._native is not bool:
            return self._narrow(self._widen(values))
        return np.array(values, self.dtype).reshape(self.shape)

    def read_strings(self, elements: Sequence[str | bytes]) -> Array:
        """For values that came as bytes, and so are known to be sound."""
        self._check_count(len(elements))
        return np.array(elements, object).reshape(self.shape)

    def _check_count(self, count: int) -> None:
        if count != self.count:
            raise ValueError(f"shape {list(self.shape)} needs {self.count} values, got {count}")

    def flatten(self, data: list[Any]) -> list[Any]:
        if not data or type(data[0]) is not list:
            return data
        level = [data]
        for depth, size in enumerate(self.shape):
            for item in level:
                if type(item) is not list or len(item) != size:
                    got = f"a list of {len(item)}" if type(item) is list else _show(item)
                    raise ValueError(
                        f"nested data is ragged or not of shape {list(self.shape)}: expected a "
                        f"list of {size} at depth {depth}, got {got}"
                    )
            level = list(itertools.chain.from_iterable(level))
        return level

    def _convert(self, value: Any, index: int) -> Any:
        kind = type(value)
        if kind is self._native or (self._floating and kind is int):
            return value
        if self._native is int and kind is float and value.is_integer():
            if abs(value) < _EXACT_IN_FLOAT:
                return int(value)
        elif self._floating and kind is str and value in _NON_FINITE:
            raise ValueError(f"got the string {_show(value)} at index {index}; write it unquoted")
        wanted = {float: "a number", int: "an integer", bool: "true or false", str: "a string"}
        raise ValueError(
            f"expected {wanted[self._native]} ({self.datatype}) at index {index}, "
            f"got {_show(value)}" + ("; the data is ragged" if kind is list else "")
        )

    def _widen(self, values: list[Any]) -> Array:
        try:
            return np.array(values, wide_dtype(self.datatype))
        except OverflowError:
            return np.array(values, object)

    def _narrow(self, wide: Array) -> Array:
        self._check_count(wide.size)
        if wide.dtype == object and self._floating:
            outside = np.array([type(value) is int and abs(value) >= 2**1023 for value in wide])
        elif self._floating:
            with np.errstate(over="ignore"):
                narrow = wide.astype(self.dtype)
            outside = np.isinf(narrow)
            if outside.any():
                outside &= np.isfinite(wide)
        else:
            limits = np.iinfo(self.dtype)
            outside = (wide < limits.min) | (wide > limits.max)
        if outside.any():
            index = int(outside.argmax())
            raise ValueError(
                f"{str(wide[index])[:40]} at index {index} is out of range for {self.datatype}"
            )
        return (narrow if self._floating else wide.astype(self.dtype)).reshape(self.shape)


def wide_dtype(datatype: str) -> np.dtype[Any]:
    return np.dtype("d" if datatype in FLOATS else "Q" if datatype == "UINT64" else "q")


def is_finite(array: Array) -> bool:
    return DATATYPES[array.dtype] not in FLOATS or bool(np.isfinite(array).all())


def has_non_finite(text: bytes, tensors: Tensors) -> bool:
    """Whether orjson may have put null for a number, as it wrote `text` from `tensors`."""
    # In a long reply it is quicker to look at the numbers than at their text.
    if len(text) < _LONG_REPLY:
        return b"null" in text
    return not all(map(is_finite, tensors.values()))


def to_json(array: Array) -> Any:
    """The flat values as orjson takes them. It writes null for those that are not finite."""
    if (kind := array.dtype.kind) not in "OV":
        return array.ravel()
    if kind == "V":
        return array.ravel().astype(np.float32)
    strings = array.ravel().tolist()
    if bytes in map(type, strings):
        raise InvalidRequest("a tensor holds bytes that are not UTF-8, so it can only go as binary")
    return strings


def to_json_with_non_finite(array: Array) -> Any:
    """The same, with NaN and Infinity written bare, as Triton and Python do."""
    flat = to_json(array)
    return flat if is_finite(array) else spell_non_finite(flat)


def spell_non_finite(floats: Array) -> orjson.Fragment:
    """For an array that has some."""
    pieces = orjson.dumps(floats, option=orjson.OPT_SERIALIZE_NUMPY).split(b"null")
    words = json.dumps(floats[~np.isfinite(floats)].tolist()).encode()[1:-1].split(b", ")
    return orjson.Fragment(b"".join(itertools.chain(*zip(pieces, [*words, b""], strict=True))))


def _check_text(values: list[str]) -> None:
    for index, value in enumerate(values):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the string at index {index} holds a lone surrogate") from None


def _show(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value)[:40]
