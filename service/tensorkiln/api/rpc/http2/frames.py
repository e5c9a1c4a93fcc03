"""The vocabulary of HTTP/2 (RFC 9113): frames and faults."""

import struct
from enum import IntEnum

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

_SIZES = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_SETTING_RANGES = {ENABLE_PUSH: range(2), MAX_FRAME_SIZE: range(FRAME_BYTES, 1 << 24)}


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


def window_update(stream: int, more: int) -> bytes:
    return frame(WINDOW_UPDATE, 0, stream, WORD.pack(more))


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
