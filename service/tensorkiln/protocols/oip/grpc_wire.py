"""Takes `ModelInfer`'s messages apart and puts them together, without copying their tensors.

Protobuf would copy raw contents twice each way. Its wire form is a row of fields, so those are cut
out before the rest is parsed, and appended after the rest is serialized.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from tensorkiln.errors import InvalidRequest, KilnError
from tensorkiln.protocols.messages import message, parse
from tensorkiln.protocols.pieces import Content, Piece, content_of, pieces_of

_Request = message("inference.ModelInferRequest")
Response = message("inference.ModelInferResponse")
_Streamed = message("inference.ModelStreamInferResponse")

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {_VARINT: 0, 1: 8, 5: 4}
_SHORT_BYTES = 1 << 14
_MOST_FIELDS = 1 << 13
_HEAD_FIELDS = (
    _Request.MODEL_NAME_FIELD_NUMBER,
    _Request.MODEL_VERSION_FIELD_NUMBER,
    _Request.ID_FIELD_NUMBER,
)
_LAST = Response(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()


class InferRequest(msgspec.Struct, gc=False):
    head: Any
    """A `ModelInferRequest`. Of a long message it holds only the model and the id."""
    rest: bytes
    """All of a long message but its raw contents. The codec parses it, maybe off the event loop."""
    raw: Sequence[bytes | memoryview]
    timeout: float | None

    def fields(self) -> Any:
        return parse(_Request, self.rest) if self.rest else self.head

    def __reduce__(self) -> tuple[Any, ...]:
        return InferRequest, (None, self.rest, [*map(bytes, self.raw)], self.timeout)


def read_request(data: memoryview, timeout: float | None = None) -> InferRequest:
    if len(data) <= _SHORT_BYTES:
        fields = parse(_Request, data)
        return InferRequest(fields, b"", fields.raw_input_contents, timeout)
    head, rest, raw = [], [], []
    for number, field, value in _fields(data):
        if number == _Request.RAW_INPUT_CONTENTS_FIELD_NUMBER and field[0] & 7 == _DELIMITED:
            raw.append(value)
        else:
            rest.append(field)
            if number in _HEAD_FIELDS:
                head.append(field)
    return InferRequest(parse(_Request, b"".join(head)), b"".join(rest), raw, timeout)


def write_response(head: bytes, request_id: str, raw: Sequence[memoryview]) -> Content:
    pieces: list[Piece] = [head]
    if text := request_id.encode():
        pieces += _field_head(Response.ID_FIELD_NUMBER, len(text)), text
    for contents in raw:
        pieces += _field_head(Response.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, len(contents)), contents
    return content_of(pieces)


def streamed(response: Content) -> Content:
    head = _field_head(_Streamed.INFER_RESPONSE_FIELD_NUMBER, len(response) + len(_LAST))
    return content_of([head, *pieces_of(response), _LAST])


def streamed_failure(request: memoryview, error: KilnError) -> bytes:
    """It carries the request's id, by which a client tells which one failed."""
    failure = _Streamed(error_message=str(error).encode(errors="replace"))
    failure.infer_response.MergeFromString(_LAST)
    with suppress(KilnError):
        failure.infer_response.id = read_request(request).head.id
    serialized: bytes = failure.SerializeToString()
    return serialized


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """The number of each, all its bytes, and those of its value."""
    start = 0
    with suppress(LookupError):
        for _ in range(_MOST_FIELDS):
            tag, middle = _varint(data, start)
            if (kind := tag & 7) in (_VARINT, _DELIMITED):
                size, middle = _varint(data, middle)
            if (end := middle + (size if kind == _DELIMITED else _FIXED_SIZES[kind])) > len(data):
                break
            yield tag >> 3, data[start:end], data[middle:end]
            if (start := end) == len(data):
                return
    raise InvalidRequest(f"the message is not a ModelInferRequest of up to {_MOST_FIELDS} fields")


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise IndexError


def _field_head(number: int, size: int) -> bytes:
    prefix = [number << 3 | _DELIMITED]
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return bytes([*prefix, size])
