"""Measures what the engines of a process hold, and gives back what they have freed."""

import ctypes
import gc
import os
import platform
import resource
from collections import Counter
from pathlib import Path

import psutil

from tensorkiln import machine
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import Cancel, Engine
from tensorkiln.tensors import Tensors

# The share of a limit at which engines make room, so that the rest of the server can go on.
_CROWDED = 0.75
# Inputs that differ by less than this factor count as being of one size.
_MARKEDLY = 1.25
_M_TRIM_THRESHOLD = -1
_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")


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
