"""Decodes and encodes large messages without holding up the event loop.

JSON parsers and writers keep the interpreter lock, so a thread is no help with text. Text of middle
size takes turns on the loop, and the largest goes to a helper process.
"""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, thread_time
from typing import Any, Literal

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Codec, Contract

AT_ONCE_TEXT = 1 << 14
"""Bytes of text that take about as long to convert as to put off."""
ON_LOOP_BYTES = 4 << 20
"""Text up to here takes some 10 ms, and a copy far less."""

# Odd text, such as numbers with NaN among them, takes a parser that is twenty times slower.
_SLOW_SECONDS = 0.03
_WARY_BYTES = ON_LOOP_BYTES // 20
_WARY_SECONDS = 60
_IDLE_SECONDS = 30


class _Helper:
    """A process that runs `_help`. Pickle moves its large buffers with the lock released."""

    def __init__(self) -> None:
        near, far = socket.socketpair()
        with near, far:
            self._process = subprocess.Popen([sys.executable, "-Pm", __name__], stdin=far.fileno())
            self._pipe = near.makefile("rwb")
        self.retirement: asyncio.TimerHandle | None = None

    def ask(self, question: object) -> object:
        try:
            pickle.dump(question, self._pipe, pickle.HIGHEST_PROTOCOL)
            self._pipe.flush()
            return pickle.load(self._pipe)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise KilnError(
                "the process that converts large messages died, probably for lack of memory"
            ) from None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):
            self._pipe.close()


class Helpers:
    """What the converters of a process share."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.turn_on_loop = asyncio.Lock()
        self._vacancies = asyncio.Semaphore(most)
        self._idle: list[_Helper] = []

    async def ask(self, question: object) -> Any:
        async with self._vacancies:
            helper = self._idle.pop() if self._idle else _Helper()
            if helper.retirement:
                helper.retirement.cancel()
            try:
                answer = await asyncio.shield(asyncio.to_thread(helper.ask, question))
            except asyncio.CancelledError:
                helper.kill()
                raise
            loop = asyncio.get_running_loop()
            helper.retirement = loop.call_later(_IDLE_SECONDS, self._retire, helper)
            self._idle.append(helper)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _retire(self, helper: _Helper) -> None:
        self._idle.remove(helper)
        asyncio.get_running_loop().run_in_executor(None, helper.close)


class Converter:
    """One endpoint's. Each has its places in the lines for the loop and for the helpers, and no
    more, so models take turns.
    """

    def __init__(self, contract: Contract, helpers: Helpers) -> None:
        self._contract, self._helpers = contract, helpers
        self._place, self._places_at_helpers = asyncio.Lock(), asyncio.Semaphore(helpers.most)
        self._wary_until = 0.0

    async def convert(
        self,
        codec: Codec[Any, Any],
        method: Literal["decode", "encode"],
        arguments: tuple[Any, ...],
        size: int,
        text: int,
    ) -> Any:
        """Call the codec on a message of `size` bytes, `text` of them as text."""
        work = partial(getattr(codec, method), *arguments)
        if not self._needs_helper(text):
            if size > ON_LOOP_BYTES:
                return await asyncio.to_thread(work)
            async with self._place, self._helpers.turn_on_loop:
                await asyncio.sleep(0)
                # One that stood ahead in the line may have been slow.
                if not self._needs_helper(text):
                    return self._timed(work)
        async with self._places_at_helpers:
            return await self._helpers.ask((type(codec), self._contract, method, arguments))

    def _needs_helper(self, text: int) -> bool:
        return text > (_WARY_BYTES if monotonic() < self._wary_until else ON_LOOP_BYTES)

    def _timed(self, work: Callable[[], object]) -> object:
        before = thread_time()
        try:
            return work()
        finally:
            if thread_time() - before > _SLOW_SECONDS:
                self._wary_until = monotonic() + _WARY_SECONDS


def _help() -> None:
    with socket.socket(fileno=0).makefile("rwb") as pipe, suppress(EOFError, OSError):
        while True:
            pickle.dump(_answer(*pickle.load(pipe)), pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()


def _answer(
    kind: type[Codec[Any, Any]], contract: Contract, method: str, arguments: tuple[Any, ...]
) -> object:
    try:
        return getattr(kind(contract), method)(*arguments)
    except Exception as error:
        return error


if __name__ == "__main__":
    _help()
