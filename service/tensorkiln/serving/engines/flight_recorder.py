"""What an API process is running, in memory that outlives it.

The supervisor makes one recorder for each API process and hands it on to the replacement, which
reads from it what was running at the crash. A run costs two stores.
"""

import signal
from multiprocessing.sharedctypes import RawArray
from typing import NamedTuple

SLOTS = 4096
_EXIT_CODE, _RETIRED = SLOTS, SLOTS + 1
_DIGITS = 15
# What a thread brings on itself. Any other death may have come from outside.
_FAULTS = (signal.SIGFPE, signal.SIGSEGV, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP)


class Crash(NamedTuple):
    running: set[str]
    """The start of each recipe that was being run or loaded."""
    cause: str
    certain: bool
    """There is no doubt about who caused it."""


def tag_of(recipe: str) -> int:
    return int(recipe[:_DIGITS], 16)


class FlightRecorder:
    def __init__(self) -> None:
        self._shared = RawArray("q", SLOTS + 2)

    def slots(self) -> memoryview:
        """A run writes the tag of its recipe in a free slot, and zero when it is over."""
        return memoryview(self._shared).cast("B").cast("q")[:SLOTS]

    def note_exit(self, code: int) -> None:
        self._shared[_EXIT_CODE] = code

    def note_retirement(self) -> None:
        """The process has named its culprit itself, so whatever else it runs is innocent."""
        self._shared[_RETIRED] = 1

    def blames_a_model(self) -> bool:
        return bool(self._shared[_RETIRED]) or any(self.slots())

    def last_crash(self) -> Crash:
        tags = () if self._shared[_RETIRED] else self.slots()
        running = {f"{tag:0{_DIGITS}x}" for tag in tags if tag}
        code = self._shared[_EXIT_CODE]
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return Crash(running, str(cause).lower(), len(running) == 1 and -code in _FAULTS)

    def clear(self) -> None:
        self._shared[:] = [0] * len(self._shared)
