"""The routes of Triton's extensions to the Open Inference Protocol."""

import asyncio
import os
from typing import Any

from fastapi import APIRouter, Request

from tensorkiln.api.bodies import body_of
from tensorkiln.api.context import MODEL_PATHS, ModelRoute, Services, Shared, needs
from tensorkiln.api.replies import takes_json
from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.metadata import model_config
from tensorkiln.protocols.oip_request import NO_SHARED_MEMORY
from tensorkiln.protocols.repository import read_index_request

router = APIRouter(tags=["triton"])

_LOADING = ("queued", "compiling")


@router.get("/v2/models/stats", dependencies=needs("api"))
async def statistics(services: Shared) -> dict[str, Any]:
    """Requests, runs and their times, for every version that has been loaded."""
    return {"process": os.getpid(), "model_stats": services.traffic.statistics()}


async def model_statistics(route: ModelRoute, services: Shared) -> dict[str, Any]:
    """Requests, runs and their times: of one version, of an alias's, or of all of a model's."""
    name, reference = route
    await services.registry.describe(route)
    routing = await services.registry.routing(name)
    numbers = [None] if reference is None else sorted(routing.targets(reference))
    found = [each for number in numbers for each in services.traffic.statistics(name, number)]
    return {"model_stats": found}


async def config(route: ModelRoute, services: Shared) -> dict[str, Any]:
    """The version that would answer, as a Triton model configuration."""
    endpoint = await services.registry.describe(route)
    return model_config(endpoint.contract, endpoint.platform)


async def index_of(services: Services, *, only_ready: bool) -> list[dict[str, str]]:
    return [
        {"name": entry.name, "version": str(entry.number), "state": "READY"}
        if entry.ready
        else {
            "name": entry.name,
            "version": str(entry.number),
            "state": "LOADING" if entry.state in _LOADING else "UNAVAILABLE",
            "reason": entry.reason,
        }
        for entry in await asyncio.to_thread(services.store.catalog.index)
        if entry.ready or not only_ready
    ]


@router.post(
    "/v2/repository/index", dependencies=needs("api"), openapi_extra=takes_json({"ready": True})
)
async def index(request: Request, services: Shared) -> list[dict[str, str]]:
    """Every version of every model, with its state. `ready` leaves out those that cannot answer."""
    body = await body_of(request, 1 << 16, "the protocol")
    return await index_of(services, only_ready=read_index_request(body))


async def refuse_shared_memory() -> None:
    raise InvalidRequest(NO_SHARED_MEMORY)


for path in MODEL_PATHS:
    router.get(f"{path}/config", dependencies=needs("api"))(config)
    router.get(f"{path}/stats", dependencies=needs("api"))(model_statistics)

for memory in ("system", "cuda"):
    router.add_api_route(
        f"/v2/{memory}sharedmemory/{{rest:path}}",
        refuse_shared_memory,
        methods=["GET", "POST"],
        dependencies=needs("api"),
        include_in_schema=False,
    )
