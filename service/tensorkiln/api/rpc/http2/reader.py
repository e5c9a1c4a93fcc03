"""Cuts a connection's bytes into frames, and joins those that belong together."""

from typing import NamedTuple, Protocol

from tensorkiln.api.rpc.http2 import frames
from tensorkiln.api.rpc.http2.frames import (
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEAD,
    HEADER_BYTES,
    MAX_WINDOW,
    PADDED,
    PREFACE,
    PRIORITIZED,
    Code,
    Violation,
)
from tensorkiln.api.rpc.http2.headers import HeaderReader, Headers

# All connections read into this, and each has taken out what it needs before the next one reads.
_INBOX = memoryview(bytearray(1 << 18))
_PRIORITY_BYTES = 5


class NotHttp2(Exception):
    """The connection does not begin with the preface."""


class Receiver(Protocol):
    """Payloads are valid only during the call. `last` ends the client's side of the stream."""

    def on_preface(self) -> None: ...

    def on_headers(self, number: int, headers: Headers, last: bool) -> None: ...

    def on_data(self, number: int, payloads: list[memoryview], size: int, last: bool) -> None:
        """`size` is what counts against the windows, padding included."""

    def on_control(self, kind: int, flags: int, number: int, payload: memoryview) -> None: ...


class _SplitBlock(NamedTuple):
    """A header block whose end is in a later frame."""

    number: int
    last: bool
    start: bytearray


class FrameReader:
    """Has the two methods of a `BufferedProtocol`."""

    def __init__(self) -> None:
        self.has_preface = False
        self._read_headers = HeaderReader().read
        self._partial = b""
        self._split: _SplitBlock | None = None

    def buffer(self) -> memoryview:
        _INBOX[: len(self._partial)] = self._partial
        return _INBOX[len(self._partial) :]

    def read(self, count: int, receiver: Receiver) -> None:
        """Pass on all that is whole, now that `count` bytes have been put in the buffer."""
        data = _INBOX[: len(self._partial) + count]
        if not self.has_preface:
            if not PREFACE.startswith(data[: len(PREFACE)]):
                raise NotHttp2
            if len(data) < len(PREFACE):
                self._partial = bytes(data)
                return
            self.has_preface, data = True, data[len(PREFACE) :]
            receiver.on_preface()
        self._partial = bytes(data[self._read_frames(data, receiver) :])

    def _read_frames(self, data: memoryview, receiver: Receiver) -> int:
        """Returns where the last whole frame ends."""
        start, length = 0, len(data)
        while length - start >= HEAD.size:
            word, flags, number = head = HEAD.unpack_from(data, start)
            size, kind, number = word >> 8, word & 255, number & MAX_WINDOW
            if size > FRAME_BYTES:
                raise Violation("a frame is too long", Code.FRAME_SIZE_ERROR)
            if (end := start + (step := HEAD.size + size)) > length:
                break
            payload = data[end - size : end]
            if self._split or kind == frames.CONTINUATION:
                self._continue_headers(kind, flags, number, payload, receiver)
            elif kind == frames.DATA:
                # A tensor is a long row of frames with one head, which are taken as one.
                payloads = [_unpadded(payload) if flags & PADDED else payload]
                while not flags and end + step <= length and HEAD.unpack_from(data, end) == head:
                    end += step
                    payloads.append(data[end - size : end])
                receiver.on_data(number, payloads, size * len(payloads), bool(flags & END_STREAM))
            elif kind == frames.HEADERS:
                self._begin_headers(flags, number, payload, receiver)
            else:
                frames.check_control(kind, number, size)
                receiver.on_control(kind, flags, number, payload)
            start = end
        return start

    def _begin_headers(
        self, flags: int, number: int, payload: memoryview, receiver: Receiver
    ) -> None:
        block = _unpadded(payload) if flags & PADDED else payload
        block = block[_PRIORITY_BYTES:] if flags & PRIORITIZED else block
        last = bool(flags & END_STREAM)
        if flags & END_HEADERS:
            receiver.on_headers(number, self._read_headers(bytes(block)), last)
        else:
            self._split = _SplitBlock(number, last, bytearray(block))

    def _continue_headers(
        self, kind: int, flags: int, number: int, payload: memoryview, receiver: Receiver
    ) -> None:
        split = self._split
        if not split or (kind, number) != (frames.CONTINUATION, split.number):
            raise Violation("the frames of a header block are not in a row")
        split.start.extend(payload)
        if len(split.start) > HEADER_BYTES:
            raise Violation(f"the headers are over the limit of {HEADER_BYTES} bytes")
        if flags & END_HEADERS:
            self._split = None
            receiver.on_headers(number, self._read_headers(bytes(split.start)), split.last)


def _unpadded(payload: memoryview) -> memoryview:
    if not payload or payload[0] >= len(payload):
        raise Violation("a frame has more padding than bytes")
    return payload[1 : len(payload) - payload[0]]
