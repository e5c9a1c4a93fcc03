"""The server's side of an HTTP/2 connection: frames in, and a task for each stream."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, cast

from tensorkiln.api.rpc.http2 import frames
from tensorkiln.api.rpc.http2.frames import (
    ACK,
    DEFAULT_WINDOW,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEAD,
    HEADER_BYTES,
    MAX_WINDOW,
    PADDED,
    PREFACE,
    PRIORITIZED,
    SETTING,
    WORD,
    Code,
    HeaderReader,
    Violation,
    frame,
    unpadded,
)
from tensorkiln.api.rpc.http2.stream import WINDOW, Stream
from tensorkiln.serving.limits import Room

Handler: TypeAlias = Callable[[Stream], Coroutine[Any, Any, None]]

MAX_STREAMS = 256

_OUR_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    frames.INITIAL_WINDOW_SIZE: WINDOW,
    frames.MAX_HEADER_LIST_SIZE: HEADER_BYTES,
}
# The streams' own windows bound what is buffered, so the connection's is opened wide.
_GREETING = frame(
    frames.SETTINGS, 0, 0, b"".join(SETTING.pack(*each) for each in _OUR_SETTINGS.items())
) + frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(MAX_WINDOW - DEFAULT_WINDOW))
_WRONG_PORT = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    b'{"error": "this port speaks gRPC without TLS; HTTP is on --port", "code": "invalid_request"}'
)
_WRITE_BYTES = 1 << 18
_LINGER_SECONDS = 1
# All connections read into this, and each has taken out what it needs before the next one reads.
_INBOX = memoryview(bytearray(1 << 18))


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self, handler: Handler, patience: float, room: Room, everyone: set["Connection"]
    ) -> None:
        self.window, self.congested = DEFAULT_WINDOW, False
        self.patience, self.room = patience, room
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._handler, self._everyone = handler, everyone
        self._streams: dict[int, Stream] = {}
        self._newest = self._last_taken = 0
        self._stream_window = DEFAULT_WINDOW
        self._received = 0
        self._read_headers = HeaderReader().read
        # The stream, flags and pieces so far of a header block that is split over frames.
        self._split: tuple[int, int, bytearray] | None = None
        self._partial = b""
        self._output: list[bytes | memoryview] = []
        self._output_bytes = 0
        self._greeted = self._leaving = self._done = False
        self._idle_rounds = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._everyone.add(self)
        self._watch = self._loop.call_later(self.patience, self._look_for_idleness)

    def connection_lost(self, exc: Exception | None) -> None:
        self._done = True
        self._everyone.discard(self)
        self._watch.cancel()
        self._drop_streams()
        self.closed.set_result(None)

    def pause_writing(self) -> None:
        # A client that does not read gets no more work done, nor any more pings answered.
        self.congested = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self.congested, self._idle_rounds = False, 0
        self._transport.resume_reading()
        self._wake_all()

    def send(self, *pieces: bytes | memoryview) -> None:
        """All that one turn of the loop has to say goes out in one write."""
        if not self._output:
            self._loop.call_soon(self._flush)
        self._output += pieces
        self._output_bytes += len(pieces[-1])
        if self._output_bytes > _WRITE_BYTES:
            self._flush()

    def leave(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        """Finish the streams that have begun. Clients take any others to a new connection."""
        payload = WORD.pack(self._last_taken) + WORD.pack(code) + reason[:200].encode()
        if self._greeted and (code or not self._leaving):
            self.send(frame(frames.GOAWAY, 0, 0, payload))
        self._leaving = True
        if code:
            self._drop_streams()
        if not self._streams:
            self._hang_up()
            # An idle client may not look at its socket for a long time.
            self._loop.call_later(_LINGER_SECONDS, self._transport.close)

    def get_buffer(self, sizehint: int) -> memoryview:
        _INBOX[: len(self._partial)] = self._partial
        return _INBOX[len(self._partial) :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._done:
            return
        data = _INBOX[: len(self._partial) + nbytes]
        try:
            self._partial = bytes(data[self._consume(data) :])
        except Violation as violation:
            self.leave(violation.code, str(violation))

    def _consume(self, data: memoryview) -> int:
        """Act on all that is whole, and return its length."""
        start, length = 0 if self._greeted else self._greet(data), len(data)
        while self._greeted and length - start >= HEAD.size:
            word, flags, number = head = HEAD.unpack_from(data, start)
            if (size := word >> 8) > FRAME_BYTES:
                raise Violation("a frame is too long", Code.FRAME_SIZE_ERROR)
            if (end := start + (step := HEAD.size + size)) > length:
                break
            kind, payload = word & 255, data[end - size : end]
            if self._split or kind == frames.CONTINUATION:
                self._on_continuation(kind, flags, number & MAX_WINDOW, payload)
            elif kind == frames.DATA:
                # A tensor is a long row of frames with one head, which are taken as one.
                payloads = [payload]
                while not flags and end + step <= length and HEAD.unpack_from(data, end) == head:
                    end += step
                    payloads.append(data[end - size : end])
                self._on_data(flags, number & MAX_WINDOW, payloads)
            elif kind == frames.HEADERS:
                self._on_headers(flags, number & MAX_WINDOW, payload)
            else:
                self._on_control(kind, flags, number & MAX_WINDOW, payload)
            start = end
        return start

    def _greet(self, data: memoryview) -> int:
        if not PREFACE.startswith(data[: len(PREFACE)]):
            self.send(_WRONG_PORT)
            raise Violation("the client does not speak HTTP/2")
        if len(data) < len(PREFACE):
            return 0
        self._greeted = True
        self.send(_GREETING)
        return len(PREFACE)

    def _on_control(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        frames.check_control(kind, number, len(payload))
        if kind == frames.WINDOW_UPDATE:
            self._on_window_update(number, WORD.unpack(payload)[0] & MAX_WINDOW)
        elif kind == frames.RST_STREAM and (stream := self._stream(number)):
            self._drop(stream)
        elif kind == frames.SETTINGS:
            self._on_settings(flags, payload)
        elif kind == frames.PING and not flags & ACK:
            self.send(frame(frames.PING, ACK, 0, bytes(payload)))

    def _on_data(self, flags: int, number: int, payloads: list[memoryview]) -> None:
        size = len(payloads) * len(payloads[0])
        self._received += size
        if self._received > MAX_WINDOW // 2:
            self.send(frame(frames.WINDOW_UPDATE, 0, 0, WORD.pack(self._received)))
            self._received = 0
        if flags & PADDED:
            payloads = [unpadded(payloads[0])]
        if not (stream := self._stream(number)):
            return
        stream.credit -= size
        if stream.ended or stream.credit < 0:
            self._drop(stream, Code.STREAM_CLOSED if stream.ended else Code.FLOW_CONTROL_ERROR)
            return
        for payload in payloads:
            stream.buffer += payload
        self.room.held += len(payloads) * len(payloads[0])
        stream.ended = bool(flags & END_STREAM)
        stream.wake()

    def _on_headers(self, flags: int, number: int, payload: memoryview) -> None:
        block = unpadded(payload) if flags & PADDED else payload
        block = block[5:] if flags & PRIORITIZED else block
        if flags & END_HEADERS:
            self._open(flags, number, bytes(block))
        else:
            self._split = number, flags, bytearray(block)

    def _on_continuation(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        if not self._split or (kind, number) != (frames.CONTINUATION, self._split[0]):
            raise Violation("the frames of a header block are not in a row")
        _, first_flags, block = self._split
        block += payload
        if len(block) > HEADER_BYTES:
            raise Violation(f"the headers are over the limit of {HEADER_BYTES} bytes")
        if flags & END_HEADERS:
            self._split = None
            self._open(first_flags, number, bytes(block))

    def _open(self, flags: int, number: int, block: bytes) -> None:
        # Even a block that is refused has to be decoded, as later ones build on it.
        headers = self._read_headers(block)
        if stream := self._streams.get(number):
            self._on_trailers(stream, flags)
            return
        if number <= self._newest or not number & 1:
            raise Violation("a stream's number is used twice, or is not a client's")
        self._newest, self._idle_rounds = number, 0
        if not headers:
            self._reset(number, Code.PROTOCOL_ERROR)
        elif self._leaving or len(self._streams) >= MAX_STREAMS:
            self._reset(number, Code.REFUSED_STREAM)
        else:
            self._last_taken = number
            stream = self._streams[number] = Stream(self, number, headers, self._stream_window)
            stream.ended = bool(flags & END_STREAM)
            stream.task = self._loop.create_task(self._serve(stream))

    def _on_trailers(self, stream: Stream, flags: int) -> None:
        if stream.ended or not flags & END_STREAM:
            self._drop(stream, Code.STREAM_CLOSED if stream.ended else Code.PROTOCOL_ERROR)
        stream.ended = True
        stream.wake()

    async def _serve(self, stream: Stream) -> None:
        try:
            await self._handler(stream)
        finally:
            if stream.number in self._streams:
                if not (stream.finished and stream.ended):
                    self._reset(stream.number, Code.NO_ERROR if stream.finished else Code.CANCEL)
                self._forget(stream)

    def _on_window_update(self, number: int, more: int) -> None:
        if not more:
            raise Violation("a window is changed by 0")
        if not number:
            self.window += more
            if self.window > MAX_WINDOW:
                raise Violation("a window overflows", Code.FLOW_CONTROL_ERROR)
            if self.window <= more:
                self._wake_all()
        elif stream := self._stream(number):
            stream.window += more
            if stream.window > MAX_WINDOW:
                self._drop(stream, Code.FLOW_CONTROL_ERROR)
            stream.wake()

    def _on_settings(self, flags: int, payload: memoryview) -> None:
        # The other settings only allow for more than is ever sent.
        window = frames.read_settings(flags, payload).get(frames.INITIAL_WINDOW_SIZE)
        if window is not None:
            for stream in self._streams.values():
                stream.window += window - self._stream_window
            self._stream_window = window
            self._wake_all()
        if not flags & ACK:
            self.send(frame(frames.SETTINGS, ACK, 0))

    def _stream(self, number: int) -> Stream | None:
        """None for one that has ended, whose frames may still be on their way."""
        if number > self._newest or not number & 1:
            raise Violation("a frame is for a stream that has not begun")
        return self._streams.get(number)

    def _drop(self, stream: Stream, code: Code | None = None) -> None:
        stream.task.cancel()
        if code:
            self._reset(stream.number, code)
        self._forget(stream)

    def _drop_streams(self) -> None:
        for stream in [*self._streams.values()]:
            self._drop(stream)

    def _forget(self, stream: Stream) -> None:
        del self._streams[stream.number]
        if stream.buffer:
            stream.take(len(stream.buffer))
        if self._leaving and not self._streams:
            self._hang_up()

    def _reset(self, number: int, code: Code) -> None:
        self.send(frame(frames.RST_STREAM, 0, number, WORD.pack(code)))

    def _wake_all(self) -> None:
        """The first to wake may take all that there is to send, so they take turns at that."""
        for stream in self._streams.values():
            stream.wake()
        if first := next(iter(self._streams), None):
            self._streams[first] = self._streams.pop(first)

    def _flush(self) -> None:
        output, self._output, self._output_bytes = self._output, [], 0
        if output and not self._done and not self._transport.is_closing():
            self._transport.write(b"".join(output))

    def _hang_up(self) -> None:
        """Only half: to close while the client is sending could lose it the last replies."""
        self._flush()
        if not self._done and not self._transport.is_closing():
            self._transport.write_eof()
        self._done, self._idle_rounds = True, 0

    def _look_for_idleness(self) -> None:
        self._watch = self._loop.call_later(self.patience, self._look_for_idleness)
        self._idle_rounds = 0 if self._streams and not self.congested else self._idle_rounds + 1
        if self._idle_rounds > 1:
            if self._done or self.congested:
                self._transport.abort()
            else:
                self.leave()
