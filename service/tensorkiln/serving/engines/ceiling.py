"""Bounds the memory that the runs of an API process may take.

ONNX Runtime's tensors come from one arena of bounded size. Strings and other runtimes use the heap,
so the kernel is also told how far the process may grow: past that an allocation fails, and with it
one run, where otherwise the whole server would be killed.
"""

import re
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from tensorkiln import machine
from tensorkiln.runtimes import ort
from tensorkiln.settings import Settings

# For the stacks of threads that start later, and the interpreter's own needs.
_SLACK, _SLACK_PER_CORE = 512 << 20, 32 << 20
# Parsing JSON takes several times the size of the text.
_REQUEST_GROWTH = 8
_EXHAUSTED = re.compile(
    r"bad.alloc|MemoryError|Available memory of|OOM when|out of memory"
    r"|(?:failed to|unable to|cannot|can't) allocate",
    re.IGNORECASE,
)


class Ceiling:
    """Lets the process grow by `headroom` beyond what it held after the last load."""

    def __init__(self, headroom: int, cores: int) -> None:
        self._headroom = headroom + _SLACK + _SLACK_PER_CORE * cores
        self._given = resource.getrlimit(resource.RLIMIT_DATA)
        self._loads = 0
        self._lock = threading.Lock()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def lower(self) -> None:
        self._count(0)

    def _count(self, loads: int) -> None:
        if sys.platform != "linux":
            return
        with self._lock:
            self._loads += loads
            limit, hard = self._given
            if not self._loads:
                wanted = psutil.Process().memory_info().data + self._headroom
                limit = wanted if limit == resource.RLIM_INFINITY else min(limit, wanted)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def limit_runs(settings: Settings, cores: int) -> Ceiling:
    """Bound the arena at this process's share of `--run-memory`, and the heap to match."""
    arena = settings.run_memory // settings.workers
    ort.share_arena(arena)
    # Bounded, or in a small container the kernel's killer would come before the ceiling.
    parsing = min(_REQUEST_GROWTH * settings.max_request, machine.memory_bytes() // 8)
    return Ceiling(arena + settings.max_queue_bytes + parsing, cores)


def is_exhaustion(error: Exception) -> bool:
    """No runtime has an exception class for it."""
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def is_arena_full(error: Exception) -> bool:
    return "Available memory of" in str(error)
