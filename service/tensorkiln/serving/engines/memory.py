"""What keeps the API process within its share of memory, beside the pool's budget.

ONNX Runtime's tensors come from one arena of bounded size. Strings and other runtimes use the heap,
so the kernel is also told how far the process may grow: past that an allocation fails, and with it
one run, where otherwise the whole server would be killed.
"""

import ctypes
import gc
import os
import platform
import re
import resource
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from tensorkiln import machine
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import Cancel, Engine
from tensorkiln.settings import Settings
from tensorkiln.tensors import Tensors

# For the stacks of threads that start later, and the interpreter's own needs.
_SLACK, _SLACK_PER_CORE = 512 << 20, 32 << 20
# The share of a limit at which engines make room, so that the rest of the server can go on.
_CROWDED = 0.75
# Parsing JSON takes several times the size of the text.
_REQUEST_GROWTH = 8
# Inputs that differ by less than this factor count as being of one size.
_MARKEDLY = 1.25
_M_TRIM_THRESHOLD = -1
_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")
_EXHAUSTED = re.compile(
    r"bad.alloc|MemoryError|Available memory of|OOM when|out of memory"
    r"|(?:failed to|unable to|cannot|can't) allocate",
    re.IGNORECASE,
)


def is_exhaustion(error: Exception) -> bool:
    """No runtime has an exception class for it."""
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


def is_arena_full(error: Exception) -> bool:
    return "Available memory of" in str(error)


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


class Metered:
    """Follows the size of an engine that packs its weights at its first runs, and keeps the
    buffers of its largest. Only such runs are measured, since a measurement takes milliseconds.
    """

    def __init__(self, engine: Engine, size: int, streams: int) -> None:
        self.size = size
        self._engine, self._streams = engine, streams
        # By `spread`, since each way to run has buffers and packed weights of its own.
        self._largest: Counter[bool] = Counter()
        self._unmeasured: Counter[bool] = Counter()

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        values = sum(array.size for array in inputs.values())
        if values > self._largest[spread] * _MARKEDLY:
            self._largest[spread], self._unmeasured[spread] = values, self._streams
        if self._unmeasured[spread] <= 0 or values * _MARKEDLY < self._largest[spread]:
            return self._engine.run(inputs, spread=spread, cancel=cancel)
        self._unmeasured[spread] -= 1
        before = private_bytes()
        try:
            return self._engine.run(inputs, spread=spread, cancel=cancel)
        finally:
            growth = private_bytes() - before
            self.size += max(0, growth)


def private_bytes() -> int:
    """What is resident, less mapped files where the system tells them apart."""
    # A load frees copies as large as the weights, which would pass for the engine's own.
    _trim_heap()
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def is_crowded() -> bool:
    """Many engines can use up maps, threads or descriptors long before they fill the budget."""
    descriptors = psutil.Process().num_fds() / resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    shares = [descriptors, machine.share_of_tasks()]
    if _MAP_LIMIT.exists():
        shares.append(
            Path("/proc/self/maps").read_bytes().count(b"\n") / int(_MAP_LIMIT.read_text())
        )
    return max(shares) > _CROWDED


def give_back() -> None:
    """Return to the system what is free but still held."""
    gc.collect()
    ort.shrink_arena()
    _trim_heap()


def _trim_heap() -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    # That spares the top of each thread's own heap, which only a large `free` there gives back.
    if threshold := os.environ.get("MALLOC_TRIM_THRESHOLD_"):
        libc.mallopt(_M_TRIM_THRESHOLD, 0)
        bytearray(1 << 17)
        libc.mallopt(_M_TRIM_THRESHOLD, int(threshold))
