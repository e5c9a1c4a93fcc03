"""Keeps the loaded engines within a budget, by unloading the one that was used longest ago.

Engines that do not fit together take turns. One that is kept busy stays for as long as its load
took, so that no more than half of the time goes on loading.
"""

import threading
import time
from typing import Protocol
from weakref import WeakSet

from tensorkiln.documents import EngineInfo
from tensorkiln.serving import memory

_POLL_SECONDS = 0.005


class Tenant(Protocol):
    info: EngineInfo
    size: int
    used_at: float

    def in_use(self) -> bool: ...
    def has_had_its_turn(self) -> bool: ...
    def unload(self) -> None:
        """Return once its last run has ended and its memory is free."""


class Pool:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.loads = self.evictions = 0
        self.used_at = 0.0
        """When the last run of any engine ended."""
        self._tenants: WeakSet[Tenant] = WeakSet()
        self._guard = threading.Lock()
        # Held by the one that is making room, so that small engines cannot overtake a large one.
        self._queue = threading.Lock()

    @property
    def used(self) -> int:
        return sum(tenant.size for tenant in self.tenants())

    def admit(self, newcomer: Tenant) -> None:
        """Wait for room and take it. What is larger than the whole budget gets to be alone."""
        with self._queue:
            while (others := self.tenants()) and (
                sum(other.size for other in others) + newcomer.size > self.budget
                or memory.is_crowded()
            ):
                self._evict_one(others)
            with self._guard:
                self._tenants.add(newcomer)
            self.loads += 1

    def evict_from_gpu(self, gpu: int | None) -> bool:
        """Unload one engine of this GPU. False if it has none."""
        with self._queue:
            while others := [
                tenant
                for tenant in self.tenants()
                if tenant.info.device == "cuda" and tenant.info.gpu == gpu
            ]:
                if self._evict_one(others):
                    return True
        return False

    def _evict_one(self, candidates: list[Tenant]) -> bool:
        """False, after a short wait, if none of them can go yet."""
        if not (due := [tenant for tenant in candidates if tenant.has_had_its_turn()]):
            time.sleep(_POLL_SECONDS)
            return False
        victim = min(due, key=lambda tenant: (tenant.in_use(), tenant.used_at))
        victim.unload()
        self.release(victim)
        self.evictions += 1
        return True

    def release(self, tenant: Tenant) -> None:
        with self._guard:
            self._tenants.discard(tenant)

    def tenants(self) -> list[Tenant]:
        with self._guard:
            return list(self._tenants)
