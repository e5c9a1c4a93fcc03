"""The memory of a process's engines: a budget, kept by unloading the one used longest ago.

Engines that do not fit together take turns. One that is kept busy stays for as long as its load
took, so that no more than half of the time goes on loading.
"""

import threading
import time
from typing import TYPE_CHECKING
from weakref import WeakSet

from tensorkiln.serving.engines import memory

if TYPE_CHECKING:
    from tensorkiln.serving.engines.managed import ManagedEngine

_POLL_SECONDS = 0.005
# How long a load waits for the runs of one engine to end, before it tries the next as well.
_PATIENCE_SECONDS = 0.25
_LULL_SECONDS = 10


class Pool:
    def __init__(self, budget: int, ceiling: memory.Ceiling) -> None:
        self.budget, self.ceiling = budget, ceiling
        self.loads = self.evictions = 0
        self.used_at = 0.0
        """When the last run of any engine ended."""
        self.untidy = False
        """Something has been let go that the system should get back."""
        self._tidied_at = time.monotonic()
        self._engines: WeakSet[ManagedEngine] = WeakSet()
        self._guard = threading.Lock()
        # Held by the one that is making room, so that small engines cannot overtake a large one.
        self._queue = threading.Lock()

    @property
    def used(self) -> int:
        return sum(engine.size for engine in self._members())

    def admit(self, engine: "ManagedEngine") -> bool:
        """Wait for room and take it. False if the engine was only paused, and has kept its own."""
        with self._queue:
            if engine.loaded:
                return False
            self._make_room(engine)
            with self._guard:
                self._engines.add(engine)
            self.loads += 1
            return True

    def refit(self, engine: "ManagedEngine") -> None:
        """Make room for an engine that has turned out larger than it was thought to be."""
        with self._queue:
            if engine.loaded:
                self._make_room(engine)

    def evict_from_gpu(self, gpu: int | None) -> bool:
        """Unload one engine of this GPU. False if it has none."""
        with self._queue:
            while others := [
                each
                for each in self._members()
                if each.info.device == "cuda" and each.info.gpu == gpu
            ]:
                if self._evict_one(others):
                    return True
        return False

    def release(self, engine: "ManagedEngine") -> None:
        with self._guard:
            self._engines.discard(engine)

    def tidy(self, *, idle: bool) -> None:
        """Give freed memory back. Runs then have to fault it in again, so it needs a reason."""
        now = time.monotonic()
        if self.untidy or self._tidied_at < self.used_at < now - _LULL_SECONDS:
            self.untidy, self._tidied_at = False, now
            memory.give_back()
            if idle:
                self.ceiling.lower()

    def _make_room(self, engine: "ManagedEngine") -> None:
        """What is larger than the whole budget gets to be alone."""
        while (others := [each for each in self._members() if each is not engine]) and (
            sum(each.size for each in others) + engine.size > self.budget or memory.is_crowded()
        ):
            self._evict_one(others)

    def _evict_one(self, candidates: list["ManagedEngine"]) -> bool:
        """False, after a short wait, if none of them can go yet.

        A run may last a minute, so busy engines are paused one after another. The first to fall
        idle goes, and the others carry on.
        """
        paused: list[ManagedEngine] = []
        next_pause = 0.0
        while not (idle := [each for each in paused if not each.in_use()]):
            now = time.monotonic()
            if now > next_pause and (due := [e for e in candidates if e.has_had_its_turn()]):
                paused.append(min(due, key=lambda each: (each.in_use(), each.used_at)))
                paused[-1].pause()
                next_pause = now + _PATIENCE_SECONDS
                continue
            time.sleep(_POLL_SECONDS)
            if not paused:
                return False
        paused.remove(victim := idle[0])
        for each in paused:
            each.resume()
        victim.unload()
        self.release(victim)
        self.evictions += 1
        self.untidy = True
        return True

    def _members(self) -> list["ManagedEngine"]:
        with self._guard:
            return list(self._engines)
