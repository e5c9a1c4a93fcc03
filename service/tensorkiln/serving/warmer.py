"""Loads the endpoints that a model's routes lead to. Where one will not load, the old serves on."""

import logging
import math
from collections.abc import Awaitable, Callable

from tensorkiln.errors import DeviceUnavailable, KilnError, NotFound, NotReady
from tensorkiln.serving.endpoint import Endpoint, Signatures
from tensorkiln.serving.engines.loader import Loader
from tensorkiln.serving.routes import WarmModel
from tensorkiln.serving.traffic import Traffic
from tensorkiln.store.routing import Reference, Routing
from tensorkiln.store.versions import Version

log = logging.getLogger(__name__)


class Warmer:
    def __init__(
        self, read: Callable[[str, int], Awaitable[Version]], loader: Loader, traffic: Traffic
    ) -> None:
        self._read, self._loader, self._traffic = read, loader, traffic

    async def follow(self, old: WarmModel, routing: Routing) -> WarmModel:
        """A model with the references of `old`, which lead where `routing` says."""
        new = WarmModel(routing)
        new.setbacks = old.setbacks if old.routing.revision == routing.revision else 0
        for reference, before in old.targets.items():
            try:
                await self.add(new, reference, old)
            except NotFound:
                continue
            except KilnError as error:
                # A newer version that will not load must not take down the one that works.
                if not routing.unloaded and before.keys() <= set(routing.ready):
                    _note_setback(new, "keeps serving as before", error)
                    new.targets[reference] = before
                    new.endpoints = {n: old.endpoints[n] for n in before} | new.endpoints
        new.setbacks = new.setbacks + 1 if new.retry_at < math.inf else 0
        for number in old.routing.states.keys() - routing.states.keys():
            self._traffic.counters.forget(routing.name, number)
        return new

    async def add(
        self, model: WarmModel, reference: Reference, old: WarmModel | None = None
    ) -> None:
        """Load a reference's versions into the model, or take them from `old` if unchanged."""
        routing, weights, failures = model.routing, {}, []
        routing.check_loaded()
        for number, weight in routing.targets(reference).items():
            present = old.endpoints.get(number) if old else None
            try:
                if number not in model.endpoints:
                    version = await self._read(routing.name, number)
                    model.endpoints[number] = await self.open(version, present)
            except NotFound:
                raise
            except KilnError as error:
                if present is None:
                    failures.append(error)
                    continue
                _note_setback(model, f"keeps the engine that version {number} had", error)
                model.endpoints[number] = present
            weights[number] = weight
        if not weights:
            raise failures[0]
        for failure in failures:
            _note_setback(model, "lets the other versions of an alias stand in", failure)
        model.targets[reference] = weights

    async def open(self, version: Version, present: Endpoint | None = None) -> Endpoint:
        """The endpoint of a version: `present`, if nothing has changed."""
        if version.state != "ready" or version.portable is None:
            cause = f": {version.error.error}" if version.error else ""
            raise NotReady(
                f"version {version.number} of {version.name!r} is {version.state}{cause}"
            )
        batcher = await self._loader.load(version)
        endpoint = present
        if endpoint is None or (endpoint.batcher, endpoint.facade) != (batcher, version.facade):
            endpoint = Endpoint(version, batcher, self._traffic)
            for note in endpoint.binding.notes if endpoint.binding else ():
                log.warning("%s version %d: %s", version.name, version.number, note)
        endpoint.signatures = await self._open_others(version, endpoint.signatures.others)
        return endpoint

    async def _open_others(self, version: Version, present: dict[str, Endpoint]) -> Signatures:
        signatures = Signatures(version.signature_name)
        for name, extra in version.extras.items():
            if extra.error:
                signatures.failed[name] = extra.error.error
                continue
            try:
                signatures.others[name] = await self.open(extra, present.get(name))
            except (NotReady, DeviceUnavailable) as error:
                signatures.unloadable[name] = str(error)
        return signatures


def _note_setback(model: WarmModel, remedy: str, error: KilnError) -> None:
    if not model.setbacks:
        log.warning("%s %s: %s", model.routing.name, remedy, error)
    model.retry_later(error)
