"""One HTTP/2 stream, as the task that serves it sees it."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tensorkiln.api.rpc.frames import (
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

WINDOW = 1 << 20
"""The most that a client may send on a stream ahead of what is being read."""
_WIDEST_WINDOW = 1 << 24


class Link(Protocol):
    """What the streams of a connection share."""

    window: int
    congested: bool
    patience: float

    def send(self, *pieces: bytes | memoryview) -> None: ...


class Stream:
    """The connection changes its fields and calls `wake`. One task reads, and one writes."""

    def __init__(self, link: Link, number: int, headers: Headers, window: int) -> None:
        self.number, self.headers = number, headers
        self.window = window
        """The bytes that may be sent now."""
        self.credit = WINDOW
        """The bytes that the client may send now."""
        self.chunks: deque[memoryview] = deque()
        self.ended = False
        """The client has sent all that it will."""
        self.finished = False
        self.task: asyncio.Task[None]
        self._link = link
        # A client has so many seconds of our waiting to move a frame's worth of bytes.
        self._allowance, self._moved = link.patience, 0
        self._waiters: list[asyncio.Future[None]] = []

    async def read(self, most: int, *, patient: bool = False) -> list[memoryview]:
        """What has arrived, up to `most` bytes. Nothing means the end."""
        chunks, pieces = self.chunks, []
        if not chunks and not self.ended:
            await self._wait(partial(self._has_news, most), patient)
        while chunks and most:
            piece = chunks.popleft()
            if len(piece) > most:
                chunks.appendleft(piece[most:])
                piece = piece[:most]
            pieces.append(piece)
            most -= len(piece)
            self._moved += len(piece)
        return pieces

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

    def _has_news(self, wanted: int) -> bool:
        if self.chunks or self.ended:
            return True
        # Credit is given only to a reader that waits, which bounds what is buffered.
        credit = max(WINDOW, min(wanted, _WIDEST_WINDOW))
        if self.credit <= credit // 2:
            self._link.send(frame(WINDOW_UPDATE, 0, self.number, WORD.pack(credit - self.credit)))
            self.credit = credit
        return False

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
