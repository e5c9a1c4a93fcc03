"""One HTTP/2 stream, as the task that serves it sees it."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from tensorkiln.api.rpc.http2.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    HEAD,
    HEADERS,
    WINDOW_UPDATE,
    WORD,
    Headers,
    frame,
)
from tensorkiln.errors import ClientStalled
from tensorkiln.serving.limits import Room

WINDOW = 1 << 20
"""The most that a client may send on a stream ahead of what is being read."""
_WIDEST_WINDOW = 1 << 24


class Link(Protocol):
    """What the streams of a connection share."""

    window: int
    congested: bool
    patience: float
    room: Room

    def send(self, *pieces: bytes | memoryview) -> None: ...


class Stream:
    """The connection changes its fields and calls `wake`. One task reads, and one writes."""

    def __init__(self, link: Link, number: int, headers: Headers, window: int) -> None:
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
        self.task: asyncio.Task[None]
        self._link = link
        # A client has so many seconds of our waiting to move a frame's worth of bytes.
        self._allowance, self._moved = link.patience, 0
        self._waiters: list[asyncio.Future[None]] = []

    async def more(self, wanted: int, *, patient: bool = False) -> bool:
        """Wait for the buffer to grow, towards `wanted` bytes. False if it never will."""
        had = len(self.buffer)
        # Credit is given only to a reader that waits, which bounds what is buffered.
        credit = max(WINDOW, min(wanted - had, _WIDEST_WINDOW))

        def has_news() -> bool:
            if self.credit <= credit // 2 and not self.ended:
                more, self.credit = WORD.pack(credit - self.credit), credit
                self._link.send(frame(WINDOW_UPDATE, 0, self.number, more))
            return self.ended or len(self.buffer) > had

        await self._wait(has_news, patient)
        self._moved += len(self.buffer) - had
        return len(self.buffer) > had

    def pad(self, count: int) -> None:
        """Put so many bytes in front of the buffer."""
        self.buffer[:0] = bytes(count)
        self._link.room.held += count

    def take(self, most: int) -> bytearray:
        """The start of the buffer. Of the two parts, it is the smaller that is copied."""
        taken = self.buffer
        if 2 * most < len(taken):
            taken = taken[:most]
            del self.buffer[:most]
        else:
            self.buffer = taken[most:]
            del taken[most:]
        self._link.room.held -= len(taken)
        return taken

    def write_headers(self, block: bytes, *, last: bool = False) -> None:
        self._link.send(frame(HEADERS, END_HEADERS | (END_STREAM * last), self.number, block))
        self.finished = last

    async def write(self, data: bytes | memoryview) -> None:
        link, rest = self._link, memoryview(data)
        while rest:
            if not self._may_write():
                await self._wait(self._may_write)
            size = min(len(rest), self.window, link.window, FRAME_BYTES)
            self.window -= size
            link.window -= size
            self._moved += size
            link.send(HEAD.pack(size << 8 | DATA, 0, self.number), rest[:size])
            rest = rest[size:]

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def _may_write(self) -> bool:
        return self.window > 0 and self._link.window > 0 and not self._link.congested

    async def _wait(self, until: Callable[[], bool], patient: bool = False) -> None:
        loop = asyncio.get_running_loop()
        if patient or self._moved >= FRAME_BYTES:
            self._allowance, self._moved = self._link.patience, 0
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
