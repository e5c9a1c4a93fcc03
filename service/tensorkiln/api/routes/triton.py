"""The routes of Triton's extensions to the Open Inference Protocol."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from tensorkiln.api import repository
from tensorkiln.api.http.bodies import body_of
from tensorkiln.api.routes.dependencies import ModelRoute, Shared, needs, on_model
from tensorkiln.api.routes.openapi import takes_json
from tensorkiln.api.statistics import model_stats
from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.oip.metadata import model_config
from tensorkiln.protocols.oip.repository import read_index_request, read_load_request
from tensorkiln.protocols.oip.request import NO_SHARED_MEMORY
from tensorkiln.serving.converter import ON_LOOP_BYTES

router = APIRouter(tags=["triton"])


@router.get("/v2/models/stats", dependencies=needs("api"))
async def statistics(services: Shared) -> dict[str, Any]:
    """Requests, runs and their times, for every version that has been loaded."""
    return {"model_stats": model_stats(services.traffic.counters)}


@on_model(router.get, "/stats", "api")
async def model_statistics(route: ModelRoute, services: Shared) -> dict[str, Any]:
    """Requests, runs and their times: of one version, of an alias's, or of all of a model's."""
    name, reference = route
    await services.registry.describe(route)
    routing = await services.registry.routing(name)
    numbers = () if reference is None else routing.targets(reference).keys()
    return {"model_stats": model_stats(services.traffic.counters, name, numbers)}


@on_model(router.get, "/config", "api")
async def config(route: ModelRoute, services: Shared) -> dict[str, Any]:
    """The version that would answer, as a Triton model configuration."""
    endpoint = await services.registry.describe(route)
    stated = endpoint.binding.max_batch_size if endpoint.binding else None
    return model_config(endpoint.contract, endpoint.platform, stated)


@router.post(
    "/v2/repository/index", dependencies=needs("api"), openapi_extra=takes_json({"ready": True})
)
async def index(request: Request, services: Shared) -> list[dict[str, str]]:
    """Every version of every model, with its state. `ready` leaves out those that cannot answer."""
    body = await body_of(request, 1 << 16, "the protocol")
    return await repository.index(services, only_ready=read_index_request(body))


@router.post(
    "/v2/repository/models/{name}/load", dependencies=needs("admin"), openapi_extra=takes_json({})
)
async def load(name: str, request: Request, services: Shared) -> dict[str, str]:
    """Undo an unload, and reply once the model is warm.

    With the parameters `config` and `file:1/model.onnx` (in Base64), it makes a new version first.
    """
    body = await body_of(request, services.settings.max_request, "--max-request")
    # The parser keeps the interpreter lock, which a thread would hold for too long on a large body.
    call = services.traffic.helpers.call if len(body) > ON_LOOP_BYTES else asyncio.to_thread
    await repository.load(services, name, await call(partial(read_load_request, body)))
    return {"name": name}


@router.post("/v2/repository/models/{name}/unload", dependencies=needs("admin"))
async def unload(name: str, services: Shared) -> dict[str, str]:
    """Stop answering and free the memory, until the model is loaded again. Nothing is deleted."""
    await repository.unload(services, name)
    return {"name": name}


@router.api_route(
    "/v2/{kind}sharedmemory/{rest:path}",
    methods=["GET", "POST"],
    dependencies=needs("api"),
    include_in_schema=False,
)
async def refuse_shared_memory() -> None:
    raise InvalidRequest(NO_SHARED_MEMORY)
