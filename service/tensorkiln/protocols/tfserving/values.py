"""Tensors as nested JSON lists, whose shape is that of the nesting. Faults are `ValueError`s."""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
import simdjson

from tensorkiln.errors import TooLarge
from tensorkiln.protocols.binary_tensors import from_base64, to_bytes, to_element
from tensorkiln.protocols.json_tensors import (
    TensorReader,
    has_non_finite,
    is_finite,
    spell_non_finite,
)
from tensorkiln.protocols.ports import MAX_RANK
from tensorkiln.tensors import DTYPES, Array, Shape, Tensors

_MOST_EMPTY_LISTS = 1 << 20


def shape_of(data: Any) -> Shape:
    """As the first item of each level tells it."""
    shape = []
    while isinstance(data, list | simdjson.Array):
        shape.append(len(data))
        if len(shape) > MAX_RANK:
            raise ValueError(f"the lists are nested more than {MAX_RANK} deep")
        data = data[0] if len(data) else None
    return tuple(shape)


def is_base64(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and "b64" in value


def read_strings(reader: TensorReader, data: Any, *, only_text: bool) -> Array:
    values = reader.flatten(data) if type(data) is list else [data]
    binary = {index: value for index, value in enumerate(values) if is_base64(value)}
    array = reader.read(["" if index in binary else value for index, value in enumerate(values)])
    for index, value in binary.items():
        element = to_element(from_base64(value["b64"]), index, only_text=only_text)
        array.reshape(-1)[index] = element
    return array


def nested(name: str, array: Array, *, exact: bool) -> Any:
    """What orjson writes as nested lists. Unless `exact`, it writes NaN and Infinity as null."""
    if not array.size:
        if math.prod(filter(None, array.shape)) > _MOST_EMPTY_LISTS:
            raise TooLarge(f"the output {name!r} is empty, but of shape {list(array.shape)}")
        return array.tolist()
    if (kind := array.dtype.kind) == "O":
        as_text = not name.endswith("_bytes")
        strings = [s if as_text and type(s) is str else _to_base64(s) for s in array.flat]
        return np.array(strings, object).reshape(array.shape).tolist()
    if kind == "V":
        array = array.astype(DTYPES["FP32"])
    numbers: Any = np.ascontiguousarray(array) if array.ndim else array[()]
    return spell_non_finite(numbers) if exact and not is_finite(array) else numbers


def write(document: Callable[[bool], Any], tensors: Tensors) -> bytes:
    """`document` is told whether to be exact, which costs a look at every number."""
    text = orjson.dumps(document(False), option=orjson.OPT_SERIALIZE_NUMPY)
    if has_non_finite(text, tensors):
        return orjson.dumps(document(True), option=orjson.OPT_SERIALIZE_NUMPY)
    return text


def _to_base64(element: str | bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(to_bytes(element)).decode()}
