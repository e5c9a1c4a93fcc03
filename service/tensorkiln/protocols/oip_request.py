"""Parses the JSON of an inference request, by the quickest parser that is exact for it."""

import json
import math
import re
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import numpy as np
import simdjson

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.json_tensors import wide_dtype
from tensorkiln.tensors import Array

# From here on, making a Python object of every number is most of a request's cost.
_BULK_BYTES = 4096
_NEGATIVE_ZERO = re.compile(rb"-0[^.\deE]")
_BUFFER_TYPES: dict[str, Any] = {"f": "d", "i": "i", "u": "u"}


class TensorParameters(msgspec.Struct, frozen=True, gc=False):
    binary_data: bool | None = None
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    # Ignoring these two would give an answer of another kind than the client asked for.
    classification: int | None = None
    shared_memory_region: str | None = None


class Input(msgspec.Struct, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = msgspec.UNSET
    parameters: TensorParameters | None = None


class Output(msgspec.Struct, gc=False):
    name: str
    parameters: TensorParameters | None = None


class Parameters(msgspec.Struct, gc=False):
    binary_data_output: bool = False
    signature: str | None = None


class Request(msgspec.Struct, gc=False):
    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: Parameters | None = None


_decode = msgspec.json.Decoder(Request).decode


def parse_request(text: bytes) -> Request:
    if len(text) > _BULK_BYTES and (request := _parse_bulk(text)):
        return request
    # The quick parsers read -0 as the integer 0, which has no sign.
    if not _NEGATIVE_ZERO.search(text):
        try:
            return _decode(text)
        except (ValueError, RecursionError):
            pass
    return _parse_anything(text)


def _parse_bulk(text: bytes) -> Request | None:
    """Numbers go straight into arrays. Gives up on whatever is unusual, faults included."""
    with suppress(ValueError, TypeError, LookupError, AttributeError, RuntimeError):
        document: Any = simdjson.Parser().parse(text)
        request = msgspec.convert(_plain(document, skip="inputs") | {"inputs": []}, Request)
        lists = 1 + (request.outputs is not None)
        for item in document["inputs"]:
            tensor = msgspec.convert(_plain(item, skip="data"), Input)
            tensor.data, count = _numbers(item["data"], tensor)
            lists += count + 1
            if (
                tensor.data.dtype.kind == "f"
                and not tensor.data.all()
                and _NEGATIVE_ZERO.search(text)
            ):
                return None
            request.inputs.append(tensor)
        # simdjson flattens any nesting, so a list that was not counted means ragged data.
        if lists == np.count_nonzero(np.frombuffer(text, np.uint8) == ord("[")):
            return request
    return None


def _plain(members: Any, skip: str) -> dict[str, Any]:
    values = {key: members[key] for key in members if key != skip}
    return {
        key: json.loads(value.mini)
        if isinstance(value, simdjson.Array | simdjson.Object)
        else value
        for key, value in values.items()
    }


def _numbers(data: Any, tensor: Input) -> tuple[Array, int]:
    """The flat values, and how many lists they came in."""
    if tensor.datatype in ("BOOL", "BYTES"):
        raise TypeError
    level, lists = [data], 0
    for depth, size in enumerate(tensor.shape if isinstance(data[0], simdjson.Array) else ()):
        level = [inner for outer in level for inner in outer] if depth else level
        if not all(isinstance(each, simdjson.Array) and len(each) == size for each in level):
            raise ValueError
        lists += len(level)
    dtype = wide_dtype(tensor.datatype)
    return np.frombuffer(data.as_buffer(of_type=_BUFFER_TYPES[dtype.kind]), dtype), lists or 1


def _parse_anything(text: bytes) -> Request:
    """Takes NaN, Infinity, -0 and a byte-order mark, and explains every fault."""
    try:
        document = json.loads(text, parse_float=_finite, parse_int=_signed)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(
            f"the body is not JSON: {error}. With binary tensors, give the length of the JSON in "
            "the header Inference-Header-Content-Length"
        ) from None
    try:
        request = msgspec.convert(document, Request)
        (request.id or "").encode()
    except ValueError as error:
        raise InvalidRequest(
            f"the body is not an inference request: {error}. Expected "
            '{"inputs": [{"name": ..., "datatype": ..., "shape": [...], "data": [...]}]}'
        ) from None
    return request


def _finite(literal: str) -> float | int:
    """A literal past the range of a double stays out of range, instead of becoming Infinity."""
    number = float(literal)
    return number if math.isfinite(number) else int(math.copysign(1, number)) * 10**309


def _signed(literal: str) -> float | int:
    return -0.0 if literal == "-0" else int(literal)
