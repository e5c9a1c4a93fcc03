"""An engine's place in the pool: what it takes, whether it is in use, and whose turn it is."""

import gc
import time
from weakref import ref

from tensorkiln.documents import Device
from tensorkiln.runtimes.engine import Engine

_SHORTEST_TURN_SECONDS = 0.05
# A turn that is not used for this long is over.
_IDLE_SECONDS = 0.01
# How long an engine that has just been loaded waits for the requests that it was loaded for.
_FIRST_RUN_SECONDS = 0.5


class Seat:
    """Runs take no lock. Each joins `runs` before it reads `open`, and the pool clears `open`
    before it reads `runs`, so one of the two always sees the other.
    """

    def __init__(self, size: int, device: tuple[Device, int | None]) -> None:
        self.device = device
        self.engine: Engine | None = None
        self.open = False
        """It holds an engine, and the pool is not about to take that away."""
        self.runs: set[int] = set()
        self.size = self._size_at_load = size
        """Bytes: a guess until it has been filled once."""
        self.used_at = self._filled_at = self._turn_ends = 0.0

    def fill(self, engine: Engine, size: int, seconds_to_load: float) -> None:
        self.size = self._size_at_load = max(self._size_at_load, size)
        self.used_at = self._filled_at = time.monotonic()
        self._turn_ends = self._filled_at + max(seconds_to_load, _SHORTEST_TURN_SECONDS)
        self.engine, self.open = engine, True

    def empty(self) -> None:
        engine = ref(self.engine)
        self.engine, self.size = None, self._size_at_load
        if engine():
            gc.collect()

    def has_had_its_turn(self) -> bool:
        now = time.monotonic()
        if self.used_at == self._filled_at:
            return self.open and now > self._filled_at + _FIRST_RUN_SECONDS
        idle = now > self.used_at + _IDLE_SECONDS and not self.runs
        return self.open and (idle or now > self._turn_ends)
