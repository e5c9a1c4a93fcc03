"""The sending side of a connection, which its streams share."""

import asyncio

from tensorkiln.api.rpc.http2.frames import DEFAULT_WINDOW

_WRITE_BYTES = 1 << 18


class Outlet:
    def __init__(self, transport: asyncio.Transport) -> None:
        self.window = DEFAULT_WINDOW
        """The bytes of data that the streams together may send now."""
        self.congested = False
        """The client is not reading what has been sent."""
        self.closed = False
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._pieces: list[bytes | memoryview] = []
        self._size = 0

    def send(self, *pieces: bytes | memoryview) -> None:
        """All that one turn of the loop has to say goes out in one write."""
        if not self._pieces:
            self._call_soon(self._flush)
        self._pieces += pieces
        self._size += len(pieces[-1])
        if self._size > _WRITE_BYTES:
            self._flush()

    def close(self) -> None:
        """Only this side: to close both while the client is sending could lose it the replies."""
        self._flush()
        if self._is_open():
            self._transport.write_eof()
        self.closed = True

    def _flush(self) -> None:
        pieces, self._pieces, self._size = self._pieces, [], 0
        if pieces and self._is_open():
            self._transport.write(b"".join(pieces))

    def _is_open(self) -> bool:
        return not (self.closed or self._transport.is_closing())
