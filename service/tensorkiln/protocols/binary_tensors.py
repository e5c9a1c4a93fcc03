"""Tensors as raw little-endian bytes. Faults are `ValueError`s, as for JSON."""

import math

import numpy as np

from tensorkiln.tensors import DTYPES, Array, Shape


def from_binary(data: memoryview, datatype: str, shape: Shape) -> Array:
    count, dtype = math.prod(shape), DTYPES[datatype]
    if datatype == "BYTES":
        strings = _strings(data)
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
    encoded = (text.encode() for text in array.flat)
    return memoryview(b"".join(len(each).to_bytes(4, "little") + each for each in encoded))


def _strings(data: memoryview) -> list[str]:
    """Each is its length in four bytes, and then itself."""
    strings: list[str] = []
    start = 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if end > len(data):
            raise ValueError(f"string {len(strings)} runs past the end of the tensor's bytes")
        try:
            strings.append(str(data[start + 4 : end], "utf-8"))
        except UnicodeDecodeError:
            raise ValueError(f"string {len(strings)} is not UTF-8, as ONNX requires") from None
        start = end
    return strings
