"""Triton's model repository, for HTTP and gRPC. A load or an unload holds for every replica."""

import asyncio
from typing import Any

from tensorkiln.api.services import Services
from tensorkiln.errors import (
    CompileError,
    Conflict,
    InvalidModel,
    InvalidRequest,
    KilnError,
    StorageFull,
)
from tensorkiln.protocols.oip.repository import Override
from tensorkiln.repository.inline import import_files
from tensorkiln.repository.watcher import take_in
from tensorkiln.store.routing import DEFAULT_ALIAS


async def index(services: Services, *, only_ready: bool) -> list[dict[str, str]]:
    catalog, entries = services.store.catalog, []
    for version in await asyncio.to_thread(catalog.index):
        entry = {"name": version.name, "version": str(version.number)}
        if version.ready:
            entries.append(entry | {"state": "READY"})
        elif not only_ready:
            state = "LOADING" if version.state in ("queued", "compiling") else "UNAVAILABLE"
            entries.append(entry | {"state": state, "reason": version.reason})
    if not only_ready:
        for name, notes in (await asyncio.to_thread(catalog.unserved)).items():
            entries.append({"name": name, "state": "UNAVAILABLE", "reason": "; ".join(notes)})
    return entries


async def load(services: Services, name: str, override: Override) -> None:
    if override.files:
        await _load_files(services, name, override.config, override.files)
    elif override.config is None:
        await _load_stored(services, name)
    else:
        raise InvalidRequest(
            "'config' is taken only with the model's files, which make a new version; send "
            "them along, or edit the config.pbtxt in the --models folder"
        )


async def unload(services: Services, name: str) -> None:
    """Stop answering and free the engines. Nothing is deleted, and requests in flight finish."""
    await asyncio.to_thread(services.store.catalog.set_unloaded, name, True)
    await services.registry.refresh(name)


async def _load_stored(services: Services, name: str) -> None:
    """Take in what the folder now holds of the model, undo an unload, and wait until it is warm."""
    store, settings, refusal = services.store, services.settings, None
    if folder := settings.models:
        refusal = await asyncio.to_thread(take_in, store, folder, settings.max_upload, name)
    await asyncio.to_thread(store.catalog.set_unloaded, name, False)
    routing = await asyncio.to_thread(store.catalog.routing, name)
    awaited = [
        number for number, state in routing.states.items() if state not in ("ready", "failed")
    ]
    for number in awaited:
        await services.registry.settled(name, number)
    routing = await asyncio.to_thread(store.catalog.routing, name)
    has_default = routing.promoted or DEFAULT_ALIAS in routing.aliases
    await _await_warm(services, name, routing.leader(None) if has_default else max(routing.states))
    if refusal and routing.owner == "folder":
        # Whoever asks for a load takes success to mean that the files as they are now answer.
        raise Conflict(f"model {name!r} is loaded, but not as its folder has it: {refusal}")


async def _load_files(
    services: Services, name: str, config: dict[str, Any] | None, files: dict[str, bytes]
) -> None:
    """Upload a model as Triton lays it out, and wait until it is warm."""
    store, limit = services.store, services.settings.max_upload
    for number in await asyncio.to_thread(import_files, store, name, config, files, limit):
        await _await_warm(services, name, number)


async def _await_warm(services: Services, name: str, number: int) -> None:
    version = await services.registry.settled(name, number)
    if problem := version.error:
        kinds: list[type[KilnError]] = [*CompileError.__subclasses__(), StorageFull]
        kind = next((kind for kind in kinds if kind.code == problem.code), InvalidModel)
        raise kind(f"version {number} of {name!r} failed: {problem.error}")
