"""The routes of the Open Inference Protocol."""

import os

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from tensorkiln import __version__
from tensorkiln.api.answering import answer_http
from tensorkiln.api.context import MODEL_PATHS, ModelRoute, Shared, needs
from tensorkiln.errors import DeviceUnavailable, NotReady
from tensorkiln.protocols.oip import HEADER_LENGTH, OipCodec, tensor_metadata

router = APIRouter(tags=["inference"])

_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1.5]}]}


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(services: Shared) -> dict[str, bool]:
    """Ready once every model of `--models` is warm or has failed."""
    if services.starting:
        raise NotReady("the models of --models are still being compiled")
    return {"ready": True}


@router.get("/v2", dependencies=needs("api"))
async def server_metadata() -> dict[str, object]:
    return {"name": "tensorkiln", "version": __version__, "extensions": ["binary_tensor_data"]}


@router.get("/v2/models/stats", dependencies=needs("api"))
async def statistics(services: Shared) -> dict[str, object]:
    """Requests and their total time, for each version that this API process has loaded."""
    return {"process": os.getpid(), "model_stats": services.traffic.statistics()}


async def model_metadata(route: ModelRoute, services: Shared) -> dict[str, object]:
    """The inputs and outputs of the version that would answer."""
    endpoint = await services.registry.describe(route)
    routing = await services.registry.routing(endpoint.name)
    numbers = routing.ready if route[1] is None else sorted(routing.targets(route[1]))
    return {
        "name": endpoint.name,
        "version": str(endpoint.number),
        "versions": [str(number) for number in numbers],
        "platform": endpoint.platform,
        "inputs": [tensor_metadata(spec) for spec in endpoint.signature.inputs if not spec.unused],
        "outputs": [tensor_metadata(spec) for spec in endpoint.signature.outputs],
    }


async def model_ready(route: ModelRoute, services: Shared) -> Response:
    try:
        endpoint = await services.registry.resolve(route)
    except (NotReady, DeviceUnavailable) as error:
        # The protocol asks for a 4xx here.
        return JSONResponse(NotReady(str(error)).document(), 400)
    return JSONResponse({"name": endpoint.name, "version": str(endpoint.number), "ready": True})


async def infer(route: ModelRoute, request: Request, services: Shared) -> Response:
    """Run the model on JSON or binary tensors."""
    content, json_length = await answer_http(services, route, OipCodec, request)
    if json_length is None:
        return Response(content, media_type="application/json")
    return Response(content, 200, {HEADER_LENGTH: str(json_length)}, "application/octet-stream")


for path in MODEL_PATHS:
    router.get(path, dependencies=needs("api"))(model_metadata)
    router.get(f"{path}/ready", dependencies=needs("api"))(model_ready)
    router.post(
        f"{path}/infer",
        dependencies=needs("api"),
        openapi_extra={"requestBody": {"content": {"application/json": {"example": _EXAMPLE}}}},
    )(infer)
