"""The memory of a process's engines: a budget, kept by unloading the one used longest ago.

Engines that do not fit together take turns. One that is kept busy stays for as long as its load
took, so that no more than half of the time goes on loading.
"""

import threading
import time
from weakref import WeakSet

from tensorkiln.serving.engines import memory
from tensorkiln.serving.engines.ceiling import Ceiling
from tensorkiln.serving.engines.seat import Seat

_POLL_SECONDS = 0.005
# How long a load waits for the runs of one engine to end, before it tries the next as well.
_PATIENCE_SECONDS = 0.25
_LULL_SECONDS = 10


class Pool:
    def __init__(self, budget: int, ceiling: Ceiling) -> None:
        self.budget, self.ceiling = budget, ceiling
        self.loads = self.evictions = 0
        self.untidy = False
        """Something has been let go that the system should get back."""
        self._tidied_at = time.monotonic()
        self._seats: WeakSet[Seat] = WeakSet()
        self._guard = threading.Lock()
        # Held by the one that is making room, so that small engines cannot overtake a large one.
        self._queue = threading.Lock()

    @property
    def used(self) -> int:
        return sum(seat.size for seat in self._members())

    def admit(self, seat: Seat) -> bool:
        """Wait for room and take it. False if the seat was closed only for a while."""
        with self._queue:
            if seat.open:
                return False
            self._make_room(seat)
            with self._guard:
                self._seats.add(seat)
            self.loads += 1
            return True

    def refit(self, seat: Seat) -> None:
        """Make room for an engine that has turned out larger than it was thought to be."""
        with self._queue:
            if seat.open:
                self._make_room(seat)

    def evict_beside(self, seat: Seat) -> bool:
        """Unload one engine of the same device. False if there is none."""
        with self._queue:
            while others := [each for each in self._members() if each.device == seat.device]:
                if self._evict_one(others):
                    return True
        return False

    def release(self, seat: Seat) -> None:
        with self._guard:
            self._seats.discard(seat)

    def tidy(self) -> None:
        """Give freed memory back. Runs then have to fault it in again, so it needs a reason."""
        now = time.monotonic()
        used_at = max((seat.used_at for seat in self._members()), default=0)
        if self.untidy or self._tidied_at < used_at < now - _LULL_SECONDS:
            self.untidy, self._tidied_at = False, now
            memory.give_back()
            if not any(seat.runs for seat in self._members()):
                self.ceiling.lower()

    def _make_room(self, seat: Seat) -> None:
        """What is larger than the whole budget gets to be alone."""
        while (others := [each for each in self._members() if each is not seat]) and (
            sum(each.size for each in others) + seat.size > self.budget or memory.is_crowded()
        ):
            self._evict_one(others)

    def _evict_one(self, candidates: list[Seat]) -> bool:
        """False, after a short wait, if none of them can go yet.

        A run may last a minute, so busy seats are closed one after another. The first to fall
        idle goes, and the others carry on.
        """
        closed: list[Seat] = []
        next_closing = 0.0
        while not (idle := [each for each in closed if not each.runs]):
            now = time.monotonic()
            if now > next_closing and (due := [s for s in candidates if s.has_had_its_turn()]):
                closed.append(min(due, key=lambda each: (bool(each.runs), each.used_at)))
                closed[-1].open = False
                next_closing = now + _PATIENCE_SECONDS
                continue
            time.sleep(_POLL_SECONDS)
            if not closed:
                return False
        closed.remove(victim := idle[0])
        for each in closed:
            each.open = True
        victim.empty()
        self.release(victim)
        self.evictions += 1
        self.untidy = True
        return True

    def _members(self) -> list[Seat]:
        with self._guard:
            return list(self._seats)
