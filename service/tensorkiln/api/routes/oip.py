"""The routes of the Open Inference Protocol."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from tensorkiln import __version__
from tensorkiln.api.context import MODEL_PATHS, ModelRoute, Shared, needs
from tensorkiln.api.routes.replies import reply, takes_json
from tensorkiln.errors import DeviceUnavailable, NotReady
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.oip.metadata import EXTENSIONS, tensors_metadata

router = APIRouter(tags=["inference"])

Signature = Annotated[str | None, Query(description="Another of a SavedModel's signatures")]

_EXAMPLE = {
    "inputs": [{"name": "celsius", "datatype": "FP32", "shape": [3], "data": [-40, 0, 100]}]
}


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    """Live as soon as the server listens."""
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(services: Shared) -> dict[str, bool]:
    """Ready once every model of `--models` is warm or has failed."""
    if reason := services.unready():
        raise NotReady(reason)
    return {"ready": True}


@router.get("/v2", dependencies=needs("api"))
async def server_metadata() -> dict[str, object]:
    """The server's name and version, and the extensions of the protocol that it has."""
    return {"name": "tensorkiln", "version": __version__, "extensions": EXTENSIONS}


async def model_metadata(
    route: ModelRoute, services: Shared, signature: Signature = None
) -> dict[str, object]:
    """The inputs and outputs of the version that would answer, or of one of its signatures."""
    endpoint = await services.registry.describe(route)
    if signature and signature != endpoint.contract.signature_name:
        endpoint = endpoint.signatures.other(signature)
    routing = await services.registry.routing(endpoint.name)
    numbers = routing.ready if route[1] is None else sorted(routing.targets(route[1]))
    return {
        "name": endpoint.name,
        "version": str(endpoint.number),
        "versions": [str(number) for number in numbers],
        "platform": endpoint.platform,
        **tensors_metadata(endpoint.signature),
    }


async def model_ready(route: ModelRoute, services: Shared) -> Response:
    """200 if the model can answer, and 400 while it cannot."""
    try:
        endpoint = await services.registry.resolve(route)
    except (NotReady, DeviceUnavailable) as error:
        # The protocol asks for a 4xx here.
        return JSONResponse(NotReady(str(error)).document(), 400)
    return JSONResponse({"name": endpoint.name, "version": str(endpoint.number), "ready": True})


async def infer(route: ModelRoute, request: Request, services: Shared) -> Response:
    """Run the model on JSON or binary tensors."""
    return await reply(services, route, OipCodec, request)


for path in MODEL_PATHS:
    router.get(path, dependencies=needs("api"))(model_metadata)
    router.get(f"{path}/ready", dependencies=needs("api"))(model_ready)
    router.post(f"{path}/infer", dependencies=needs("api"), openapi_extra=takes_json(_EXAMPLE))(
        infer
    )
