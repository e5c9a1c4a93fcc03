"""Bounds on what the requests of a process hold, and for how long."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Protocol

from tensorkiln.errors import Overloaded

TRIFLE_BYTES = 1 << 16
"""Less than a connection's own buffers, so there is nothing to save by refusing it."""
_SWEEP_SECONDS = 0.005


class Room:
    """The bytes of bodies that arrive, requests that wait, and answers until they are read."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0

    def check(self, size: int, *, mine: int = 0, kin: float = 0) -> None:
        """Refuse `size` more bytes, of a request that holds `mine`, if they do not fit.

        What its version holds already, `kin`, counts twice. One version thus fills half of the
        room at most, and there is always some left for the next.
        """
        crowded = self.held + kin + size > self.limit
        if crowded and self.held > mine and (kin or mine + size > TRIFLE_BYTES):
            raise Overloaded(
                "the server holds too many bytes of requests (--max-queue-bytes); try again shortly"
            )

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.held += size
        try:
            yield
        finally:
            self.held -= size


class Expiring(Protocol):
    deadline: float

    def expire(self) -> None: ...


class Deadlines:
    """One timer for all requests: one for each would cost as much as a small model's run."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: set[Expiring] = set()
        self.discard = self._watched.discard
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def add(self, call: Expiring) -> None:
        self._watched.add(call)
        if call.deadline < self._next:
            self._set(call.deadline)

    def _set(self, moment: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = moment
        self._timer = self._loop.call_later(moment - monotonic(), self._sweep)

    def _sweep(self) -> None:
        now, self._next = monotonic(), math.inf
        late = [call for call in self._watched if call.deadline <= now]
        for call in late:
            call.expire()
        if self._watched:
            self._set(max(min(call.deadline for call in self._watched), now + _SWEEP_SECONDS))
