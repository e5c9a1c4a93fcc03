"""Maps routes to warm endpoints, and keeps that map in step with the catalog.

A warm route is replaced in one step, and only by one that is warm too. That is why a swap, a change
of alias or a delete fails no request.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from weakref import WeakValueDictionary

from tensorkiln.documents import EngineInfo
from tensorkiln.errors import NotFound, NotReady, Unavailable
from tensorkiln.runtimes.target import Target
from tensorkiln.serving.endpoint import Endpoint
from tensorkiln.serving.engines.loader import Loader, Rebuilding
from tensorkiln.serving.routes import Route, Split, WarmModel
from tensorkiln.serving.traffic import Traffic
from tensorkiln.serving.warmer import Warmer
from tensorkiln.store import Store, bell
from tensorkiln.store.routing import Reference, Routing
from tensorkiln.store.versions import Version

log = logging.getLogger(__name__)

_REBUILD_WAIT_SECONDS = 60
_TRIM_SECONDS = 5


class Registry:
    def __init__(self, store: Store, target: Target, loader: Loader, traffic: Traffic) -> None:
        self.target = target
        self._store = store
        self._loader = loader
        self._warmer = Warmer(self.version, loader, traffic)
        self._models: dict[str, WarmModel] = {}
        self._routes: dict[Route, Endpoint | Split] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._changed = asyncio.Event()
        self._expected: dict[str, asyncio.Event] = {}

    def warm(self, route: Route) -> Endpoint | None:
        """The endpoint for one request, unless something would have to be loaded first."""
        found = self._routes.get(route)
        return found.draw() if isinstance(found, Split) else found

    async def resolve(self, route: Route) -> Endpoint:
        """The endpoint for one request."""
        if endpoint := self.warm(route):
            return endpoint
        deadline = asyncio.get_running_loop().time() + _REBUILD_WAIT_SECONDS
        while not (endpoint := self.warm(route)):
            changed = self._changed
            try:
                async with self._lock(route[0]):
                    if route not in self._routes:
                        await self._admit(*route)
            except Rebuilding:
                if asyncio.get_running_loop().time() > deadline:
                    raise
                await changed.wait()
        return endpoint

    async def describe(self, route: Route) -> Endpoint:
        """As `resolve`, but always the same endpoint of a split: that of its heaviest version."""
        await self.resolve(route)
        model = self._models[route[0]]
        weights = model.targets[route[1]]
        return model.endpoints[max(weights, key=lambda number: (weights[number], number))]

    async def routing(self, name: str) -> Routing:
        """From memory where the model is warm."""
        model = self._models.get(name)
        return model.routing if model else await self._read_routing(name)

    async def version(self, name: str, reference: Reference) -> Version:
        await self._arrival(name)
        return await asyncio.to_thread(self._store.catalog.version, name, reference, self.target.id)

    async def refresh(self, name: str, revision: int | None = None) -> None:
        """Bring a model's routes up to `revision`, or to all that was committed before the call.

        Where that fails, what is loaded keeps serving and `watch` tries again.
        """
        async with self._lock(name):
            model = self._models.get(name)
            if model is None or (revision is not None and revision <= model.routing.revision):
                return
            try:
                await self._follow(await self._read_routing(name))
            except Exception as error:
                if not (model.setbacks or isinstance(error, Unavailable)):
                    log.exception("%s cannot be refreshed; what is loaded keeps serving", name)
                model.setbacks, model.retry_at = model.setbacks + 1, math.inf
                model.retry_later(error)

    async def settled(self, name: str, number: int) -> Version:
        """Wait until a version has failed, or is ready and warm. It outwaits an outage."""
        while True:
            changed = self._changed
            with suppress(Unavailable):
                version = await self.version(name, number)
                if version.state == "ready":
                    await self.refresh(name)
                    promoted = version.options.promote
                    if not promoted or (await self.describe((name, None))).number < number:
                        await self.resolve((name, number))
                if version.settled:
                    return version
            await changed.wait()

    @asynccontextmanager
    async def trying_out(self, name: str, numbers: Iterable[int]) -> AsyncIterator[None]:
        """Load versions, or say why not. They stay warm while the block lasts."""
        held = [await self._warmer.open(await self.version(name, number)) for number in numbers]
        yield
        held.clear()

    @contextmanager
    def expecting(self, names: Iterable[str]) -> Iterator[None]:
        """The catalog is about to get these. Whoever asks for one waits until the block ends."""
        self._expected = dict.fromkeys(names, arrived := asyncio.Event())
        try:
            yield
        finally:
            self._expected = {}
            arrived.set()

    def engine_of(self, version: Version) -> EngineInfo | None:
        """What runs this version here, or will once it is asked for."""
        return self._loader.engine_of(version)

    async def watch(self) -> None:
        """Follow the changes that other processes make, for ever."""
        ear, rung = self._store.bell.listen(), asyncio.Event()

        def hear() -> None:
            self._store.bell.hush(ear)
            rung.set()

        asyncio.get_running_loop().add_reader(ear, hear)
        revision = 0
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._bound_cache())
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(rung.wait(), bell.PATIENCE)
                rung.clear()
                changed, self._changed = self._changed, asyncio.Event()
                changed.set()
                try:
                    changes = await asyncio.to_thread(self._store.catalog.changed_since, revision)
                except Exception as error:
                    if not isinstance(error, Unavailable):
                        log.exception("the catalog cannot be read; what is loaded keeps serving")
                    continue
                revision = max(changes.values(), default=revision)
                for name, changed_at in changes.items():
                    # A name that is locked may be loading what the catalog said before this change.
                    if name in self._models or name in self._locks:
                        tasks.create_task(self.refresh(name, changed_at))
                for name in [name for name, model in self._models.items() if model.is_due]:
                    if name not in self._locks:
                        tasks.create_task(self.refresh(name))

    async def _bound_cache(self) -> None:
        """Warm routes hold their files. Where that overfills the cache, evicted ones go cold."""
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            if not await asyncio.to_thread(self._store.blobs.trim):
                for name in self._models.keys() - self._locks.keys():
                    self._install(self._models[name].without_evicted())

    async def _read_routing(self, name: str) -> Routing:
        await self._arrival(name)
        return await asyncio.to_thread(self._store.catalog.routing, name)

    async def _arrival(self, name: str) -> None:
        if arrived := self._expected.get(name):
            await arrived.wait()

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    async def _admit(self, name: str, reference: Reference) -> None:
        """Make a route warm."""
        if model := self._models.get(name):
            # Another way to versions that are warm needs no database.
            with suppress(NotFound):
                weights = model.routing.targets(reference)
                if weights.keys() <= model.endpoints.keys():
                    model.targets[reference] = weights
                    self._routes[name, reference] = model.choice(reference)
                    return
        routing = await self._read_routing(name)
        while True:
            model = await self._follow(routing)
            try:
                await self._warmer.add(model, reference)
                break
            except (NotFound, NotReady):
                # The version may have been deleted as it loaded, and another be the one to ask.
                routing = await self._read_routing(name)
                if routing.revision == model.routing.revision:
                    raise
        self._install(model)

    async def _follow(self, routing: Routing) -> WarmModel:
        """Move a model's warm routes to where `routing` leads."""
        old = self._models.get(routing.name)
        if old is None or (old.routing.revision == routing.revision and not old.is_due):
            return old or WarmModel(routing)
        new = await self._warmer.follow(old, routing)
        self._install(new)
        return new

    def _install(self, model: WarmModel) -> None:
        name = model.routing.name
        if old := self._models.pop(name, None):
            for reference in old.targets:
                self._routes.pop((name, reference), None)
            # The traceback of a failed request can hold a retired engine in a cycle.
            if set(old.endpoints.values()).difference(model.endpoints.values()):
                self._loader.pool.untidy = True
        if model.targets:
            self._models[name] = model
            self._routes.update({(name, each): model.choice(each) for each in model.targets})
