"""Routes that roll versions out and back: aliases, with weights for canaries."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request

from tensorkiln.api.http.bodies import body_of
from tensorkiln.api.routes.dependencies import Shared, needs
from tensorkiln.api.routes.openapi import takes_json
from tensorkiln.api.routes.status import Alias, shown_weights
from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.json_body import parse_anything
from tensorkiln.store.routing import Weights, check_alias, number_of

router = APIRouter(tags=["rollout"], prefix="/v2/models/{name}/aliases/{alias}")

_EXAMPLE = {"weights": {"1": 100}}
_FORM = '{"weights": {"1": 90, "2": 10}}'
_MOST_BYTES = 1 << 16
_MOST_WEIGHT = 1e12


class NamedAlias(Alias):
    name: str
    alias: str


class ChangedAlias(NamedAlias):
    previous: Alias | None
    """PUT it to undo the change."""


@router.put(
    "", dependencies=needs("admin"), openapi_extra=takes_json(_EXAMPLE, Alias.model_json_schema())
)
async def put_alias(name: str, alias: str, request: Request, services: Shared) -> ChangedAlias:
    """Point an alias at ready versions, which share its requests by weight.

    The alias `default` answers the requests that name no version. The versions are loaded first,
    so no request fails or waits.
    """
    check_alias(alias)
    weights = _read_weights(await body_of(request, _MOST_BYTES, "the limit for an alias"))
    catalog, registry = services.store.catalog, services.registry
    (await asyncio.to_thread(catalog.routing, name)).check_can_target(weights)
    async with registry.trying_out(name, [number for number, weight in weights.items() if weight]):
        before = await asyncio.to_thread(catalog.set_alias, name, alias, weights)
        await registry.refresh(name)
    previous = Alias(weights=shown_weights(before)) if before else None
    return ChangedAlias(name=name, alias=alias, weights=shown_weights(weights), previous=previous)


@router.get("", dependencies=needs("api"))
async def get_alias(name: str, alias: str, services: Shared) -> NamedAlias:
    """The versions that an alias targets, and their weights."""
    routing = await asyncio.to_thread(services.store.catalog.routing, name)
    return NamedAlias(name=name, alias=alias, weights=shown_weights(routing.alias(alias)))


@router.delete("", dependencies=needs("admin"))
async def delete_alias(name: str, alias: str, services: Shared) -> NamedAlias:
    """Remove an alias. Without `default`, the newest promoted version answers again."""
    weights = await asyncio.to_thread(services.store.catalog.delete_alias, name, alias)
    await services.registry.refresh(name)
    return NamedAlias(name=name, alias=alias, weights=shown_weights(weights))


def _read_weights(body: bytes) -> Weights:
    """Read here, and not by FastAPI, so that `curl -d` works without a Content-Type."""
    given = parse_anything(body, dict[str, Any], _FORM).get("weights")
    if not isinstance(given, dict):
        raise InvalidRequest(f"the body has no object 'weights'; send {_FORM}")
    weights: Weights = {}
    for version, weight in given.items():
        number = number_of(version)
        if number is None:
            raise InvalidRequest(f"{version[:40]!r} is not a version's number; send {_FORM}")
        if type(weight) not in (int, float) or not 0 <= weight <= _MOST_WEIGHT:
            raise InvalidRequest(
                f"the weight of version {number} must be a number from 0 to {_MOST_WEIGHT:g}"
            )
        weights[number] = weight
    if not any(weights.values()):
        raise InvalidRequest(f"at least one version needs a weight above 0; send {_FORM}")
    return weights
