"""Takes `ModelInfer`'s messages apart and puts them together, without copying their tensors.

Protobuf would copy raw contents twice each way. Its wire form is a row of fields, so those are cut
out before the rest is parsed, and appended after the rest is serialized.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorkiln.errors import InvalidRequest, KilnError, TooLarge
from tensorkiln.protocols.messages import message, parse

_Request = message("inference.ModelInferRequest")
Response = message("inference.ModelInferResponse")
_Streamed = message("inference.ModelStreamInferResponse")

_DELIMITED = 2
_SHORT_BYTES = 1 << 14
_MOST_FIELDS = 1 << 16
_BYTES_A_VALUE = 4
_LAST = Response(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()


class InferRequest(NamedTuple):
    fields: Any
    """The `ModelInferRequest`, maybe without its raw contents."""
    raw: Sequence[bytes | memoryview]


def read_request(data: memoryview, max_elements: int) -> InferRequest:
    if len(data) <= _SHORT_BYTES:
        fields = parse(_Request, data)
        return InferRequest(fields, fields.raw_input_contents)
    rest, raw = _split(data)
    if len(rest) > max(_SHORT_BYTES, max_elements * _BYTES_A_VALUE):
        raise TooLarge(
            f"typed contents may take {_BYTES_A_VALUE} bytes for each of the {max_elements} values "
            "that --max-elements allows; send the tensors as raw contents"
        )
    return InferRequest(parse(_Request, rest), raw)


def write_response(head: bytes, request_id: str, raw: Sequence[memoryview]) -> bytes:
    fields: list[bytes | memoryview] = [head]
    if request_id:
        fields += _field(Response.ID_FIELD_NUMBER, request_id.encode())
    for contents in raw:
        fields += _field(Response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, contents)
    return b"".join(fields)


def streamed(response: bytes) -> bytes:
    return b"".join(_field(_Streamed.INFER_RESPONSE_FIELD_NUMBER, response + _LAST))


def streamed_failure(request: memoryview, error: KilnError) -> bytes:
    """It carries the request's id, by which a client tells which one failed."""
    failure = _Streamed(error_message=str(error).encode(errors="replace"))
    failure.infer_response.MergeFromString(_LAST)
    with suppress(KilnError):
        failure.infer_response.id = read_request(request, 0).fields.id
    serialized: bytes = failure.SerializeToString()
    return serialized


def _split(data: memoryview) -> tuple[bytes, list[memoryview]]:
    rest, raw, start = [], [], 0
    with suppress(IndexError):
        for _ in range(_MOST_FIELDS):
            tag, middle = _varint(data, start)
            size, middle = _varint(data, middle)
            # Every field that the message is known to have is delimited.
            if tag & 7 != _DELIMITED or middle + size > len(data):
                break
            if tag >> 3 == _Request.RAW_INPUT_CONTENTS_FIELD_NUMBER:
                raw.append(data[middle : middle + size])
            else:
                rest.append(data[start : middle + size])
            if (start := middle + size) == len(data):
                return b"".join(rest), raw
    raise InvalidRequest("the message is not a ModelInferRequest")


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 5]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise IndexError


def _field(number: int, data: bytes | memoryview) -> tuple[bytes, bytes | memoryview]:
    prefix, size = [number << 3 | _DELIMITED], len(data)
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return bytes([*prefix, size]), data
