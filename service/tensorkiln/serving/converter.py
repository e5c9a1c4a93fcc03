"""Decodes and encodes large messages without holding up the event loop.

JSON parsers and writers keep the interpreter lock, so a thread is no help with text. Text of middle
size takes turns on the loop, and the largest goes to a helper process.
"""

import asyncio
from collections.abc import Callable
from time import monotonic, thread_time
from typing import Any

from tensorkiln.serving.helpers import Helpers

AT_ONCE_TEXT = 1 << 14
"""Bytes of text that take about as long to convert as to put off."""
ON_LOOP_BYTES = 4 << 20
"""Text up to here takes some 10 ms, and a copy far less."""

# Odd text, such as numbers with NaN among them, takes a parser that is twenty times slower.
_SLOW_SECONDS = 0.03
_WARY_BYTES = ON_LOOP_BYTES // 20
_WARY_SECONDS = 60


class Converter:
    """One endpoint's. It has only so many places in the lines for the loop and for the helpers,
    so models take turns.
    """

    def __init__(self, helpers: Helpers, turn_on_loop: asyncio.Lock) -> None:
        self._helpers, self._turn_on_loop = helpers, turn_on_loop
        self._place, self._places_at_helpers = asyncio.Lock(), asyncio.Semaphore(helpers.most)
        self._wary_until = 0.0

    async def convert(self, work: Callable[[], Any], size: int, text: int) -> Any:
        """`work` decodes or encodes `size` bytes, `text` of them as text. It may be pickled."""
        if not self._needs_helper(text):
            if size > ON_LOOP_BYTES:
                return await asyncio.to_thread(work)
            async with self._place, self._turn_on_loop:
                await asyncio.sleep(0)
                # One that stood ahead in the line may have been slow.
                if not self._needs_helper(text):
                    return self._timed(work)
        async with self._places_at_helpers:
            return await self._helpers.call(work)

    def _needs_helper(self, text: int) -> bool:
        return text > (_WARY_BYTES if monotonic() < self._wary_until else ON_LOOP_BYTES)

    def _timed(self, work: Callable[[], object]) -> object:
        before = thread_time()
        try:
            return work()
        finally:
            if thread_time() - before > _SLOW_SECONDS:
                self._wary_until = monotonic() + _WARY_SECONDS
