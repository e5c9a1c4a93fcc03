"""The calls besides inference. Each gives the document of the HTTP route that it mirrors."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from tensorkiln.api import repository
from tensorkiln.api.access import Role
from tensorkiln.api.routes import oip, triton
from tensorkiln.api.services import Services
from tensorkiln.errors import DeviceUnavailable, NotFound, NotReady
from tensorkiln.protocols.oip.grpc import parameter_values
from tensorkiln.protocols.oip.repository import Override
from tensorkiln.serving.routes import Route, route_of

Document: TypeAlias = dict[str, Any]
Method: TypeAlias = Callable[[Services, Any], Awaitable[Document]]


async def _server_live(_: Services, __: Any) -> Document:
    return await oip.live()


async def _server_ready(services: Services, _: Any) -> Document:
    return {"ready": services.unready() is None}


async def _server_metadata(_: Services, __: Any) -> Document:
    return await oip.server_metadata()


async def _model_ready(services: Services, request: Any) -> Document:
    try:
        await services.registry.resolve(_route(request))
    except (NotFound, NotReady, DeviceUnavailable):
        return {"ready": False}
    return {"ready": True}


async def _model_metadata(services: Services, request: Any) -> Document:
    return await oip.model_metadata(_route(request), services)


async def _model_config(services: Services, request: Any) -> Document:
    return {"config": await triton.config(_route(request), services)}


async def _model_statistics(services: Services, request: Any) -> Document:
    if request.name:
        return await triton.model_statistics(_route(request), services)
    return await triton.statistics(services)


async def _index(services: Services, request: Any) -> Document:
    return {"models": await repository.index(services, only_ready=request.ready)}


async def _load(services: Services, request: Any) -> Document:
    await repository.load(services, request.model_name, Override.of(parameter_values(request)))
    return {}


async def _unload(services: Services, request: Any) -> Document:
    await repository.unload(services, request.model_name)
    return {}


def _route(request: Any) -> Route:
    return route_of(request.name, request.version or None)


METHODS: dict[str, tuple[Role | None, Method]] = {
    "ServerLive": (None, _server_live),
    "ServerReady": (None, _server_ready),
    "ServerMetadata": ("api", _server_metadata),
    "ModelReady": ("api", _model_ready),
    "ModelMetadata": ("api", _model_metadata),
    "ModelConfig": ("api", _model_config),
    "ModelStatistics": ("api", _model_statistics),
    "RepositoryIndex": ("api", _index),
    "RepositoryModelLoad": ("admin", _load),
    "RepositoryModelUnload": ("admin", _unload),
}
