"""How a route is declared, and how it gets at the services, its model and the caller's key."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.requests import HTTPConnection
from fastapi.security import HTTPBearer

from tensorkiln.api.access import Role
from tensorkiln.api.http.names import MODEL_PATHS
from tensorkiln.api.services import Services
from tensorkiln.serving.routes import Route, route_of

Handler = TypeVar("Handler")


async def _services(request: Request) -> Services:
    services: Services = request.state.services
    return services


async def _route(request: Request, name: str) -> Route:
    return route_of(name, request.path_params.get("version"))


Shared = Annotated[Services, Depends(_services)]
ModelRoute = Annotated[Route, Depends(_route)]


class _Key(HTTPBearer):
    """Being an HTTPBearer gives the OpenAPI page its field for a key."""

    def __init__(self, role: Role) -> None:
        super().__init__(scheme_name="HTTPBearer")
        self._role = role

    async def __call__(self, request: HTTPConnection) -> None:
        request.state.services.gate.admit(request.scope["headers"], self._role)


def needs(role: Role) -> list[Any]:
    return [Depends(_Key(role))]


def on_model(
    declare: Callable[..., Any],
    suffix: str,
    role: Role,
    paths: tuple[str, ...] = MODEL_PATHS,
    **options: Any,
) -> Callable[[Handler], Handler]:
    """Like `@router.get`, which `declare` may be, under each of the paths that name a model."""

    def register(handler: Handler) -> Handler:
        for path in paths:
            declare(path + suffix, dependencies=needs(role), **options)(handler)
        return handler

    return register
