"""Maps model names to warm endpoints, and keeps that map in step with the catalog."""

import asyncio
import gc
import logging
from contextlib import suppress
from typing import TypeAlias
from weakref import WeakValueDictionary, ref

from tensorkiln.documents import EngineInfo
from tensorkiln.errors import DeviceUnavailable, KilnError, NotFound, NotReady
from tensorkiln.runtimes.target import Target
from tensorkiln.serving.endpoint import Endpoint, Tally
from tensorkiln.serving.loader import Loader, Rebuilding
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.store import Store, bell
from tensorkiln.store.catalog import Version

log = logging.getLogger(__name__)

Route: TypeAlias = tuple[str, int | None]
"""A model's name, and a version's number or None for the default."""

_REBUILD_WAIT_SECONDS = 60


class Registry:
    def __init__(self, store: Store, target: Target, loader: Loader) -> None:
        self.target = target
        self.endpoints: dict[Route, Endpoint] = {}
        """The routes that are warm. An entry is replaced only by one that is warm too."""
        self.tallies: WeakValueDictionary[tuple[str, int], Tally] = WeakValueDictionary()
        self._store = store
        self._loader = loader
        self._scheduler = Scheduler(target.cores)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._changed = asyncio.Event()

    async def resolve(self, route: Route) -> Endpoint:
        if endpoint := self.endpoints.get(route):
            return endpoint
        deadline = asyncio.get_running_loop().time() + _REBUILD_WAIT_SECONDS
        while True:
            changed = self._changed
            try:
                async with self._lock(route[0]):
                    return self.endpoints.get(route) or await self._open(route)
            except Rebuilding:
                if asyncio.get_running_loop().time() > deadline:
                    raise
            await changed.wait()

    async def refresh(self, name: str) -> None:
        """When this returns, the name's routes reflect all that was committed before the call."""
        async with self._lock(name):
            before = {route: ref(end) for route, end in self.endpoints.items() if route[0] == name}
            for route in before:
                try:
                    await self._open(route)
                except KilnError:
                    # A newer version that will not load must not take down the one that works.
                    ready = await asyncio.to_thread(self._store.catalog.ready_numbers, name)
                    if self.endpoints[route].number not in ready:
                        del self.endpoints[route]
            # The traceback of a failed request can hold a retired engine in a cycle.
            if any(old() not in (None, self.endpoints.get(route)) for route, old in before.items()):
                gc.collect()

    async def settled(self, name: str, number: int) -> Version:
        """Wait until a version has failed, or is ready and warm."""
        while True:
            changed = self._changed
            version = await self.version(name, number)
            if version.settled:
                break
            await changed.wait()
        if version.state == "ready":
            await self.refresh(name)
            if not version.options.promote or (await self.resolve((name, None))).number < number:
                await self.resolve((name, number))
        return version

    async def version(self, name: str, number: int | None) -> Version:
        return await asyncio.to_thread(self._store.catalog.version, name, number, self.target.id)

    def engine_of(self, version: Version) -> EngineInfo | None:
        """What runs this version here, or will once it is asked for."""
        if version.state != "ready" or version.portable is None:
            return None
        if version.build:
            return version.build.engine
        with suppress(DeviceUnavailable):
            return self._loader.portable_info(version, version.portable)
        return None

    async def watch(self) -> None:
        """Follow the changes that other processes make, for ever."""
        ear, rung = self._store.bell.listen(), asyncio.Event()

        def hear() -> None:
            self._store.bell.hush(ear)
            rung.set()

        asyncio.get_running_loop().add_reader(ear, hear)
        revision = 0
        async with asyncio.TaskGroup() as refreshes:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(rung.wait(), bell.PATIENCE)
                rung.clear()
                changed, self._changed = self._changed, asyncio.Event()
                changed.set()
                try:
                    changes = await asyncio.to_thread(self._store.catalog.changed_since, revision)
                except Exception:
                    log.exception("the catalog cannot be read; what is loaded keeps serving")
                    continue
                revision = max(changes.values(), default=revision)
                # A name that is locked may be loading what the catalog said before this change.
                for name in changes.keys() & {*self._locks, *(name for name, _ in self.endpoints)}:
                    refreshes.create_task(self._refresh_quietly(name))

    async def _refresh_quietly(self, name: str) -> None:
        try:
            await self.refresh(name)
        except Exception:
            log.exception("%s cannot be refreshed; what is loaded keeps serving", name)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def _open(self, route: Route) -> Endpoint:
        name, number = route
        if number is None:
            version = await asyncio.to_thread(self._store.catalog.default, name, self.target.id)
        else:
            version = await self.version(name, number)
        if version.state != "ready" or version.portable is None:
            cause = f": {version.error.error}" if version.error else ""
            raise NotReady(f"version {version.number} of {name!r} is {version.state}{cause}")
        batcher = await asyncio.to_thread(self._loader.load, version)
        current = self.endpoints.get(route)
        if current and (current.number, current.batcher) == (version.number, batcher):
            return current
        tally = self.tallies.setdefault((name, version.number), Tally())
        endpoint = Endpoint(version, batcher, self._scheduler, tally)
        self.endpoints[route] = endpoint
        return endpoint


def route_of(name: str, version: str | None) -> Route:
    if version is None:
        return name, None
    if not (version.isascii() and version.isdigit() and version[0] != "0" and len(version) < 19):
        raise NotFound(f"there is no version {version[:40]!r} of {name!r}; versions are 1, 2, ...")
    return name, int(version)
