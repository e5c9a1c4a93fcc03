"""The server's side of an HTTP/2 connection: its streams, each with a task, and its end."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, cast

from tensorkiln.api.rpc.http2 import frames
from tensorkiln.api.rpc.http2.frames import (
    ACK,
    DEFAULT_WINDOW,
    HEADER_BYTES,
    MAX_WINDOW,
    SETTING,
    WORD,
    Code,
    Violation,
    frame,
    window_update,
)
from tensorkiln.api.rpc.http2.headers import Headers
from tensorkiln.api.rpc.http2.outlet import Outlet
from tensorkiln.api.rpc.http2.reader import FrameReader, NotHttp2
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
) + window_update(0, MAX_WINDOW - DEFAULT_WINDOW)
_WRONG_PORT = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n"
    b'{"error": "this port speaks gRPC without TLS; HTTP is on --port", "code": "invalid_request"}'
)
_LINGER_SECONDS = 1


class Connection(asyncio.BufferedProtocol):
    """It is in `connections` while it is open. `timeout` is --client-timeout."""

    def __init__(
        self, handler: Handler, timeout: float, room: Room, connections: set["Connection"]
    ) -> None:
        self._handler, self._timeout, self._room = handler, timeout, room
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[None] = self._loop.create_future()
        self._reader = FrameReader()
        self._streams: dict[int, Stream] = {}
        self._newest = self._last_taken = 0
        self._stream_window = DEFAULT_WINDOW
        self._unreturned = 0
        """The bytes of the connection's window that the client has used."""
        self._leaving = False
        self._idle_rounds = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._outlet = Outlet(self._transport)
        self._connections.add(self)
        self._timer = self._loop.call_later(self._timeout, self._watch)

    def connection_lost(self, exc: Exception | None) -> None:
        self._outlet.closed = True
        self._connections.discard(self)
        self._timer.cancel()
        self._drop_streams()
        self.lost.set_result(None)

    def pause_writing(self) -> None:
        # A client that does not read gets no more work done, nor any more pings answered.
        self._outlet.congested = True
        self._transport.pause_reading()

    def resume_writing(self) -> None:
        self._outlet.congested, self._idle_rounds = False, 0
        self._transport.resume_reading()
        self._wake_all()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._reader.buffer()

    def buffer_updated(self, nbytes: int) -> None:
        if self._outlet.closed:
            return
        try:
            self._reader.read(nbytes, self)
        except NotHttp2:
            self._outlet.send(_WRONG_PORT)
            self.leave()
        except Violation as violation:
            self.leave(violation.code, str(violation))

    def leave(self, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        """Finish the streams that have begun. Clients take any others to a new connection."""
        if self._reader.has_preface and (code or not self._leaving):
            payload = WORD.pack(self._last_taken) + WORD.pack(code) + reason[:200].encode()
            self._outlet.send(frame(frames.GOAWAY, 0, 0, payload))
        self._leaving = True
        if code:
            self._drop_streams()
        if not self._streams:
            self._hang_up()
            # An idle client may not look at its socket for a long time.
            self._loop.call_later(_LINGER_SECONDS, self._transport.close)

    def on_preface(self) -> None:
        self._outlet.send(_GREETING)

    def on_headers(self, number: int, headers: Headers, last: bool) -> None:
        if stream := self._streams.get(number):
            self._on_trailers(stream, last)
            return
        if number <= self._newest or not number & 1:
            raise Violation("a stream's number is used twice, or is not a client's")
        self._newest, self._idle_rounds = number, 0
        if not headers:
            self._reset(number, Code.PROTOCOL_ERROR)
        elif self._leaving or len(self._streams) >= MAX_STREAMS:
            self._reset(number, Code.REFUSED_STREAM)
        else:
            stream = Stream(
                number, headers, self._stream_window, self._outlet, self._room, self._timeout
            )
            self._last_taken, self._streams[number], stream.ended = number, stream, last
            stream.task = self._loop.create_task(self._serve(stream))

    def on_data(self, number: int, payloads: list[memoryview], size: int, last: bool) -> None:
        self._unreturned += size
        if self._unreturned > MAX_WINDOW // 2:
            self._outlet.send(window_update(0, self._unreturned))
            self._unreturned = 0
        if not (stream := self._stream(number)):
            return
        if stream.ended:
            self._drop(stream, Code.STREAM_CLOSED)
        elif size > stream.credit:
            self._drop(stream, Code.FLOW_CONTROL_ERROR)
        else:
            stream.feed(payloads, size, last)

    def on_control(self, kind: int, flags: int, number: int, payload: memoryview) -> None:
        if kind == frames.WINDOW_UPDATE:
            self._on_window_update(number, WORD.unpack(payload)[0] & MAX_WINDOW)
        elif kind == frames.RST_STREAM and (stream := self._stream(number)):
            self._drop(stream)
        elif kind == frames.SETTINGS:
            self._on_settings(flags, payload)
        elif kind == frames.PING and not flags & ACK:
            self._outlet.send(frame(frames.PING, ACK, 0, bytes(payload)))

    def _on_trailers(self, stream: Stream, last: bool) -> None:
        if stream.ended:
            self._drop(stream, Code.STREAM_CLOSED)
        elif not last:
            self._drop(stream, Code.PROTOCOL_ERROR)
        else:
            stream.feed([], 0, last)

    def _on_window_update(self, number: int, more: int) -> None:
        if not more:
            raise Violation("a window is changed by 0")
        if not number:
            self._outlet.window += more
            if self._outlet.window > MAX_WINDOW:
                raise Violation("a window overflows", Code.FLOW_CONTROL_ERROR)
            if self._outlet.window <= more:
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
            self._outlet.send(frame(frames.SETTINGS, ACK, 0))

    async def _serve(self, stream: Stream) -> None:
        try:
            await self._handler(stream)
        finally:
            if stream.number in self._streams:
                if not (stream.finished and stream.ended):
                    self._reset(stream.number, Code.NO_ERROR if stream.finished else Code.CANCEL)
                self._forget(stream)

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
        self._outlet.send(frame(frames.RST_STREAM, 0, number, WORD.pack(code)))

    def _wake_all(self) -> None:
        """The first to wake may take all that there is to send, so they take turns at that."""
        for stream in self._streams.values():
            stream.wake()
        if first := next(iter(self._streams), None):
            self._streams[first] = self._streams.pop(first)

    def _hang_up(self) -> None:
        self._outlet.close()
        self._idle_rounds = 0

    def _watch(self) -> None:
        """End a connection that has had no streams, or has not been read from, for a timeout."""
        self._timer = self._loop.call_later(self._timeout, self._watch)
        busy = self._streams and not self._outlet.congested
        self._idle_rounds = 0 if busy else self._idle_rounds + 1
        if self._idle_rounds > 1:
            if self._outlet.closed or self._outlet.congested:
                self._transport.abort()
            else:
                self.leave()
