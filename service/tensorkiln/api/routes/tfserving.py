"""The routes of TensorFlow Serving's REST API. Its labels are aliases."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from tensorkiln.api.http.general_lane import respond
from tensorkiln.api.http.names import TF_SERVING_PATHS
from tensorkiln.api.routes.dependencies import Shared, on_model
from tensorkiln.api.routes.openapi import takes_json
from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.tfserving.examples import ClassifyCodec, RegressCodec
from tensorkiln.protocols.tfserving.metadata import model_metadata, version_status
from tensorkiln.protocols.tfserving.predict import PredictCodec
from tensorkiln.serving.routes import Route, route_of

router = APIRouter(tags=["tensorflow serving"])

_on_model = partial(on_model, role="api", paths=TF_SERVING_PATHS)

_ROWS = {"instances": [-40, 0, 100]}
_EXAMPLES = {"examples": [{"x": 1.0}]}


async def _route(request: Request, name: str) -> Route:
    given = request.path_params
    if any(":" in part for part in given.values()):
        raise InvalidRequest("the calls on a model are :predict, :regress and :classify, by POST")
    # Its folders are often named like 00000123, and it reads that as a number.
    version = given["version"].lstrip("0") or "0" if "version" in given else given.get("label")
    return route_of(name, version)


ServingRoute = Annotated[Route, Depends(_route)]


@_on_model(router.post, ":predict", openapi_extra=takes_json(_ROWS))
async def predict(route: ServingRoute, request: Request) -> Response:
    """Run a model of any format on plain JSON: rows as `instances`, or tensors as `inputs`."""
    return await respond(route, PredictCodec, request)


@_on_model(router.post, ":regress", openapi_extra=takes_json(_EXAMPLES))
async def regress(route: ServingRoute, request: Request) -> Response:
    """A number for each of `examples`, from a SavedModel's signature that takes `tf.Example`s."""
    return await respond(route, RegressCodec, request)


@_on_model(router.post, ":classify", openapi_extra=takes_json(_EXAMPLES))
async def classify(route: ServingRoute, request: Request) -> Response:
    """Labels and scores for each of `examples`, from a signature that takes `tf.Example`s."""
    return await respond(route, ClassifyCodec, request)


@_on_model(router.get, "")
async def version_states(route: ServingRoute, services: Shared) -> dict[str, Any]:
    """The state of one version, of those that a label names, or of all, the newest first."""
    name, reference = route
    await services.registry.refresh(name)
    routing = await services.registry.routing(name)
    routing.check_exists()
    states = []
    for number in sorted(routing.states if reference is None else routing.targets(reference))[::-1]:
        state = routing.states[number]
        error = (await services.registry.version(name, number)).error if state == "failed" else None
        states.append(version_status(number, state, error, unloaded=routing.unloaded))
    return {"model_version_status": states}


@_on_model(router.get, "/metadata")
async def signatures(route: ServingRoute, services: Shared) -> dict[str, Any]:
    """The inputs and outputs of each signature of the version that would answer."""
    endpoint = await services.registry.describe(route)
    served = {key: each.signature for key, each in endpoint.all_signatures().items()}
    return model_metadata(endpoint.name, str(endpoint.number), served)
