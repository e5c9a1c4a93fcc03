"""One HTTP/2 stream, as the task that serves it sees it."""

import asyncio
from collections.abc import Callable

from tensorkiln.api.rpc.http2.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEAD,
    HEADERS,
    frame,
    window_update,
)
from tensorkiln.api.rpc.http2.headers import Headers
from tensorkiln.api.rpc.http2.outlet import Outlet
from tensorkiln.errors import ClientStalled
from tensorkiln.serving.limits import Room

WINDOW = 1 << 20
"""The most that a client may send on a stream ahead of what is being read."""
_WIDEST_WINDOW = 1 << 24


class Stream:
    """The connection feeds it and opens its window. One task reads, and one writes."""

    def __init__(
        self, number: int, headers: Headers, window: int, outlet: Outlet, room: Room, timeout: float
    ) -> None:
        self.number, self.headers = number, headers
        self.window = window
        """The bytes that may be sent now."""
        self.credit = WINDOW
        """The bytes that the client may send now."""
        self.buffer = bytearray()
        """What has arrived and was not taken yet. It counts against the process's room."""
        self.ended = False
        """The client has sent all that it will."""
        self.finished = False
        """So have we."""
        self.task: asyncio.Task[None]
        self._outlet, self._room, self._timeout = outlet, room, timeout
        # A client has so many seconds of our waiting to move a frame's worth of bytes.
        self._allowance, self._moved = timeout, 0
        self._waiters: list[asyncio.Future[None]] = []

    def feed(self, payloads: list[memoryview], size: int, last: bool) -> None:
        had = len(self.buffer)
        for payload in payloads:
            self.buffer += payload
        self._room.held += len(self.buffer) - had
        self.credit -= size
        self.ended = last
        self.wake()

    async def more(self, wanted: int, *, patient: bool = False) -> bool:
        """Wait for the buffer to grow, towards `wanted` bytes. False if it never will."""
        had = len(self.buffer)
        # Credit is given only to a reader that waits, which bounds what is buffered.
        credit = max(WINDOW, min(wanted - had, _WIDEST_WINDOW))

        def has_news() -> bool:
            if self.credit <= credit // 2 and not self.ended:
                self._outlet.send(window_update(self.number, credit - self.credit))
                self.credit = credit
            return self.ended or len(self.buffer) > had

        await self._wait(has_news, patient)
        self._moved += len(self.buffer) - had
        return len(self.buffer) > had

    def pad(self, count: int) -> None:
        """Put so many bytes in front of the buffer."""
        self.buffer[:0] = bytes(count)
        self._room.held += count

    def take(self, most: int) -> bytearray:
        """The start of the buffer. Of the two parts, it is the smaller that is copied."""
        taken = self.buffer
        if 2 * most < len(taken):
            taken = taken[:most]
            del self.buffer[:most]
        else:
            self.buffer = taken[most:]
            del taken[most:]
        self._room.held -= len(taken)
        return taken

    def write_headers(self, block: bytes, *, last: bool = False) -> None:
        self._outlet.send(frame(HEADERS, END_HEADERS | (END_STREAM * last), self.number, block))
        self.finished = last

    async def write(self, data: bytes | memoryview) -> None:
        outlet, rest = self._outlet, memoryview(data)
        while rest:
            if not self._may_write():
                await self._wait(self._may_write)
            size = min(len(rest), self.window, outlet.window, FRAME_BYTES)
            self.window -= size
            outlet.window -= size
            self._moved += size
            outlet.send(HEAD.pack(size << 8 | DATA, 0, self.number), rest[:size])
            rest = rest[size:]

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def _may_write(self) -> bool:
        return self.window > 0 and self._outlet.window > 0 and not self._outlet.congested

    async def _wait(self, until: Callable[[], bool], patient: bool = False) -> None:
        loop = asyncio.get_running_loop()
        if patient or self._moved >= FRAME_BYTES:
            self._allowance, self._moved = self._timeout, 0
        deadline = None if patient else loop.time() + self._allowance
        try:
            async with asyncio.timeout_at(deadline):
                while not until():
                    self._waiters.append(waiter := loop.create_future())
                    await waiter
        except TimeoutError:
            raise ClientStalled("the client was slower than --client-timeout allows") from None
        if deadline:
            self._allowance = deadline - loop.time()
