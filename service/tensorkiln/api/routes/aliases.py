"""Routes that roll versions out and back: aliases, with weights for canaries."""

import asyncio
import json
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request

from tensorkiln.api.context import Shared, needs
from tensorkiln.api.routes.bodies import chunks_of
from tensorkiln.api.routes.status import Alias, shown_weights
from tensorkiln.errors import InvalidRequest
from tensorkiln.store.catalog import check_ready
from tensorkiln.store.routing import Weights, check_alias, number_of

router = APIRouter(tags=["rollout"], prefix="/v2/models/{name}/aliases/{alias}")

_EXAMPLE = {"weights": {"1": 100}}
_FORM = 'send {"weights": {"1": 90, "2": 10}}'
_MOST_BYTES = 1 << 16
_MOST_WEIGHT = 1e12

AliasName = Annotated[str, Path(description="Starts with a letter", examples=["default"])]


class NamedAlias(Alias):
    name: str
    alias: str


class ChangedAlias(NamedAlias):
    previous: Alias | None
    """PUT it to undo the change."""


@router.put(
    "",
    dependencies=needs("admin"),
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": Alias.model_json_schema(), "example": _EXAMPLE}
            },
        }
    },
)
async def put_alias(
    name: str, alias: AliasName, request: Request, services: Shared
) -> ChangedAlias:
    """Point an alias at ready versions, which share its requests by weight.

    The alias `default` answers the requests that name no version. The versions are loaded first,
    so no request fails or waits.
    """
    check_alias(alias)
    chunks = chunks_of(request, _MOST_BYTES, "the limit for an alias")
    weights = _read_weights(b"".join([chunk async for chunk in chunks]))
    catalog, registry = services.store.catalog, services.registry
    check_ready(await asyncio.to_thread(catalog.routing, name), weights)
    async with registry.trying_out(name, [number for number, weight in weights.items() if weight]):
        before = await asyncio.to_thread(catalog.set_alias, name, alias, weights)
        await registry.refresh(name)
    previous = Alias(weights=shown_weights(before)) if before else None
    return ChangedAlias(name=name, alias=alias, weights=shown_weights(weights), previous=previous)


@router.get("", dependencies=needs("api"))
async def get_alias(name: str, alias: AliasName, services: Shared) -> NamedAlias:
    """The versions that an alias targets, and their weights."""
    routing = await asyncio.to_thread(services.store.catalog.routing, name)
    return NamedAlias(name=name, alias=alias, weights=shown_weights(routing.alias(alias)))


@router.delete("", dependencies=needs("admin"))
async def delete_alias(name: str, alias: AliasName, services: Shared) -> NamedAlias:
    """Remove an alias. Without `default`, the newest promoted version answers again."""
    weights = await asyncio.to_thread(services.store.catalog.delete_alias, name, alias)
    await services.registry.refresh(name)
    return NamedAlias(name=name, alias=alias, weights=shown_weights(weights))


def _read_weights(body: bytes) -> Weights:
    """Read here, and not by FastAPI, so that `curl -d` works without a Content-Type."""
    try:
        document = json.loads(body, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the body is not JSON ({error}); {_FORM}") from None
    given = document.get("weights") if isinstance(document, dict) else None
    if not isinstance(given, dict):
        raise InvalidRequest(f"the body has no object 'weights'; {_FORM}")
    weights: Weights = {}
    for version, weight in given.items():
        number = number_of(version)
        if number is None:
            raise InvalidRequest(f"{version[:40]!r} is not a version's number; {_FORM}")
        if type(weight) not in (int, float) or not 0 <= weight <= _MOST_WEIGHT:
            raise InvalidRequest(
                f"the weight of version {number} must be a number from 0 to {_MOST_WEIGHT:g}"
            )
        weights[number] = weight
    if not any(weights.values()):
        raise InvalidRequest(f"at least one version needs a weight above 0; {_FORM}")
    return weights


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidRequest(f"the key {key[:40]!r} is given twice")
        found[key] = value
    return found
