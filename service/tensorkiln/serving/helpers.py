"""Processes that make calls which would hold the interpreter lock for too long.

Unlike those of a `ProcessPoolExecutor`, one can be killed alone when its caller gives up, and they
leave when they are idle.
"""

import asyncio
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from io import BufferedRWPair
from typing import Any

from tensorkiln.errors import KilnError

_IDLE_SECONDS = 30


class Helpers:
    def __init__(self, most: int) -> None:
        self.most = most
        self._vacancies = asyncio.Semaphore(most)
        self._idle: dict[_Helper, asyncio.TimerHandle] = {}

    async def call(self, work: Callable[[], Any]) -> Any:
        async with self._vacancies:
            helper = self._take()
            try:
                result = await asyncio.shield(asyncio.to_thread(helper.call, work))
            except asyncio.CancelledError:
                helper.kill()
                raise
            loop = asyncio.get_running_loop()
            self._idle[helper] = loop.call_later(_IDLE_SECONDS, self._retire, helper)
        if isinstance(result, Exception):
            raise result
        return result

    def _take(self) -> "_Helper":
        while self._idle:
            helper, retirement = self._idle.popitem()
            retirement.cancel()
            # The kernel may have ended it for its memory, which is no fault of the next request.
            if helper.is_alive():
                return helper
            helper.close()
        return _Helper()

    def _retire(self, helper: "_Helper") -> None:
        del self._idle[helper]
        asyncio.get_running_loop().run_in_executor(None, helper.close)


class _Helper:
    """A process that runs `_help`. Pickle moves its large buffers with the lock released."""

    def __init__(self) -> None:
        near, far = socket.socketpair()
        with near, far:
            self._process = subprocess.Popen([sys.executable, "-Pm", __name__], stdin=far.fileno())
            self._pipe = near.makefile("rwb")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, work: Callable[[], object]) -> object:
        """An error is returned. Raised after its caller has given up, asyncio would log it."""
        try:
            _send(work, self._pipe)
            return pickle.load(self._pipe)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            return KilnError(
                "the process that converts large messages died, probably for lack of memory"
            )

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        with suppress(OSError):
            self._pipe.close()


def _send(value: object, pipe: BufferedRWPair) -> None:
    """`value` must have no cycles."""
    pickler = pickle.Pickler(pipe, pickle.HIGHEST_PROTOCOL)
    # No memo. To note a tensor's every string takes ten times as long, and holds the lock.
    pickler.fast = True
    pickler.dump(value)
    pipe.flush()


def _help() -> None:
    with socket.socket(fileno=0).makefile("rwb") as pipe, suppress(EOFError, OSError):
        while True:
            _send(_outcome(pickle.load(pipe)), pipe)


def _outcome(work: Callable[[], object]) -> object:
    try:
        return work()
    except Exception as error:
        return error


if __name__ == "__main__":
    _help()
