"""Tensors as raw little-endian bytes. Faults are `ValueError`s, as for JSON."""

import base64
import math
from typing import Any

import numpy as np

from tensorkiln.tensors import DTYPES, Array, Shape, as_string

HEADER_LENGTH = "inference-header-content-length"
"""The header that says where an HTTP body's JSON ends, and its binary tensors begin."""

_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def from_binary(data: memoryview, datatype: str, shape: Shape, *, only_text: bool = False) -> Array:
    count, dtype = math.prod(shape), DTYPES[datatype]
    if datatype == "BYTES":
        strings = _strings(data, count, only_text)
        if len(strings) != count:
            raise ValueError(f"shape {list(shape)} needs {count} strings, got {len(strings)}")
        return np.array(strings, object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise ValueError(
            f"{datatype} {list(shape)} needs {count * dtype.itemsize} bytes, got {len(data)}"
        )
    array = np.frombuffer(data, dtype).reshape(shape)
    if datatype == "BOOL" and (most := array.view(np.uint8).max(initial=0)) > 1:
        raise ValueError(f"expected bytes of 0 or 1 for BOOL, got {most}")
    # The data starts wherever the JSON ended, and kernels count on aligned numbers.
    return array if array.flags.aligned else array.copy()


def to_binary(array: Array) -> memoryview:
    if array.dtype.kind != "O":
        return array.ravel().view(np.uint8).data
    encoded = map(to_bytes, array.flat)
    return memoryview(b"".join(len(each).to_bytes(4, "little") + each for each in encoded))


def to_element(data: bytes | memoryview, index: int, *, only_text: bool) -> str | bytes:
    """One value of a BYTES tensor."""
    string = as_string(bytes(data))
    if only_text and isinstance(string, bytes):
        raise ValueError(
            f"string {index} is not UTF-8; only a model that runs on TensorFlow takes other bytes"
        )
    return string


def to_bytes(element: str | bytes) -> bytes:
    return element.encode() if isinstance(element, str) else element


def from_base64(text: Any) -> bytes:
    """Either alphabet, with or without padding and line breaks."""
    try:
        digits = text.encode("ascii").translate(_FROM_URL_SAFE, b"\r\n").rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except (AttributeError, ValueError):
        raise ValueError(f"expected a string in Base64, got {str(text)[:40]!r}") from None


def _strings(data: memoryview, count: int, only_text: bool) -> list[str | bytes]:
    """Each is its length in four bytes, and then itself."""
    strings: list[str | bytes] = []
    start = 0
    while start < len(data):
        if len(strings) == count:
            raise ValueError(f"there are more bytes than the {count} strings of its shape take")
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if end > len(data):
            raise ValueError(f"string {len(strings)} runs past the end of the tensor's bytes")
        strings.append(to_element(data[start + 4 : end], len(strings), only_text=only_text))
        start = end
    return strings
