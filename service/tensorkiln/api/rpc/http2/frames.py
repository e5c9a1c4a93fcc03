"""The vocabulary of HTTP/2 (RFC 9113): frames, faults and header blocks."""

import re
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import TypeAlias

import hpack

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY = range(8)
WINDOW_UPDATE, CONTINUATION = 8, 9
END_STREAM, ACK, END_HEADERS, PADDED, PRIORITIZED = 1, 1, 4, 8, 32
ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = 2, 3, 4
MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 5, 6

DEFAULT_WINDOW, MAX_WINDOW = 65_535, 2**31 - 1
FRAME_BYTES = 1 << 14
"""The largest payload that every peer takes."""
HEADER_BYTES = 1 << 16

HEAD = struct.Struct(">IBI")
"""A frame's length and type in one word, its flags, and its stream."""
WORD = struct.Struct(">I")
SETTING = struct.Struct(">HI")

_REMEMBERED_BLOCKS = 16
_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_SETTING_RANGES = {ENABLE_PUSH: range(2), MAX_FRAME_SIZE: range(FRAME_BYTES, 1 << 24)}
_PSEUDO_HEADERS = {b":method", b":scheme", b":path"}
_FIELD_NAME = re.compile(rb"[!-9;-@\[-~]+")
_HTTP_1_ONLY = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}


class Code(IntEnum):
    NO_ERROR = 0
    PROTOCOL_ERROR = 1
    FLOW_CONTROL_ERROR = 3
    STREAM_CLOSED = 5
    FRAME_SIZE_ERROR = 6
    REFUSED_STREAM = 7
    CANCEL = 8
    COMPRESSION_ERROR = 9


class Violation(Exception):
    """The peer broke the protocol, which ends the connection."""

    def __init__(self, reason: str, code: Code = Code.PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def check_control(kind: int, number: int, size: int) -> None:
    """For a frame that carries neither data nor headers."""
    if size != _SIZES.get(kind, size):
        raise Violation("a frame has the wrong length", Code.FRAME_SIZE_ERROR)
    if kind in ((PUSH_PROMISE, SETTINGS, PING, GOAWAY) if number else (PUSH_PROMISE, PRIORITY)):
        raise Violation("a frame is out of place")


def read_settings(flags: int, payload: memoryview) -> dict[int, int]:
    if len(payload) % SETTING.size or (flags & ACK and payload):
        raise Violation("the settings have the wrong length", Code.FRAME_SIZE_ERROR)
    settings = dict(SETTING.iter_unpack(payload))
    if any(settings.get(key, span.start) not in span for key, span in _SETTING_RANGES.items()):
        raise Violation("a setting is out of range")
    if settings.get(INITIAL_WINDOW_SIZE, 0) > MAX_WINDOW:
        raise Violation("a window overflows", Code.FLOW_CONTROL_ERROR)
    return settings


def unpadded(payload: memoryview) -> memoryview:
    if not payload or payload[0] >= len(payload):
        raise Violation("a frame has more padding than bytes")
    return payload[1 : len(payload) - payload[0]]


def header_block(fields: Iterable[tuple[str, str]]) -> bytes:
    """It uses no dynamic table, so the same bytes can be sent on any connection at any time."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode(fields, huffman=False)


class HeaderReader:
    """Decodes one connection's header blocks. A client tends to send the same one every time."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(HEADER_BYTES)
        self._known: dict[bytes, Headers] = {}

    def read(self, block: bytes) -> Headers:
        """Nothing, if the block is not that of a well-formed request."""
        if headers := self._known.get(block):
            return headers
        before = self._table()
        try:
            headers = tuple(self._decoder.decode(block, raw=True))
        except hpack.HPACKError as error:
            raise Violation(f"the headers are faulty: {error}", Code.COMPRESSION_ERROR) from None
        headers = headers if _is_request(headers) else ()
        # A block means the same for as long as the table stays the same, and must not be skipped
        # if it adds to the table.
        if self._table() != before or len(self._known) == _REMEMBERED_BLOCKS:
            self._known.clear()
        else:
            self._known[block] = headers
        return headers

    def _table(self) -> object:
        table = self._decoder.header_table
        return table.maxsize, table.dynamic_entries.copy()


def _is_request(headers: Headers) -> bool:
    pseudo = {name for name, value in headers if name.startswith(b":") and value}
    return pseudo - {b":authority"} == _PSEUDO_HEADERS and all(
        _FIELD_NAME.fullmatch(name)
        and name not in _HTTP_1_ONLY
        and (name != b"te" or value == b"trailers")
        for name, value in headers[len(pseudo) :]
    )
