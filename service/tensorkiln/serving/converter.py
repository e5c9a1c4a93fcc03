"""Decodes and encodes large messages without holding up the event loop.

JSON parsers and writers keep the interpreter lock, so a thread is no help with text. Text of middle
size takes turns on the loop, and the largest goes to a helper process, as does any that its codec
finds laborious.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorkiln.protocols.codec import Laborious
from tensorkiln.serving.helpers import Helpers

AT_ONCE_TEXT = 1 << 14
"""Bytes of text that take about as long to convert as to put off."""
ON_LOOP_BYTES = 4 << 20
"""Text up to here takes some 10 ms, and a copy far less."""


class Converter:
    """One endpoint's. It has only so many places in the lines for the loop and for the helpers,
    so models take turns.
    """

    def __init__(self, helpers: Helpers, turn_on_loop: asyncio.Lock) -> None:
        self._helpers, self._turn_on_loop = helpers, turn_on_loop
        self._place, self._places_at_helpers = asyncio.Lock(), asyncio.Semaphore(helpers.most)

    async def convert(self, work: Callable[[], Any], size: int, text: int) -> Any:
        """`work` decodes or encodes `size` bytes, `text` of them as text. It may be pickled."""
        if text <= ON_LOOP_BYTES:
            with suppress(Laborious):
                if size > ON_LOOP_BYTES:
                    return await asyncio.to_thread(work)
                async with self._place, self._turn_on_loop:
                    await asyncio.sleep(0)
                    return work()
        async with self._places_at_helpers:
            return await self._helpers.call(work)
