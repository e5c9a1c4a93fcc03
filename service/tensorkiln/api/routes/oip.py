"""The routes of the Open Inference Protocol."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from tensorkiln import __version__
from tensorkiln.api.http.general_lane import respond
from tensorkiln.api.routes.dependencies import ModelRoute, Shared, needs, on_model
from tensorkiln.api.routes.openapi import BYTES, gives, takes_json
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


@on_model(router.get, "", "api")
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


@on_model(router.get, "/ready", "api")
async def model_ready(route: ModelRoute, services: Shared) -> Response:
    """200 if the model can answer, and 400 while it cannot."""
    try:
        endpoint = await services.registry.resolve(route)
    except (NotReady, DeviceUnavailable) as error:
        # The protocol asks for a 4xx here.
        return JSONResponse(NotReady(str(error)).document(), 400)
    return JSONResponse({"name": endpoint.name, "version": str(endpoint.number), "ready": True})


@on_model(
    router.post,
    "/infer",
    "api",
    openapi_extra=takes_json(_EXAMPLE) | gives("application/json", BYTES),
)
async def infer(route: ModelRoute, request: Request) -> Response:
    """Run the model on JSON or binary tensors."""
    return await respond(route, OipCodec, request)
