"""What the routes share, and the dependencies by which they get at it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from tensorkiln.api.access import Gate, Role
from tensorkiln.api.observer import Observer
from tensorkiln.serving.engines.watchdog import Watchdog
from tensorkiln.serving.registry import Registry
from tensorkiln.serving.routes import Route, route_of
from tensorkiln.serving.traffic import Traffic
from tensorkiln.settings import Settings
from tensorkiln.store import Store

Handler = TypeVar("Handler")

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
TF_SERVING_PATHS = (
    "/v1/models/{name}",
    "/v1/models/{name}/versions/{version}",
    "/v1/models/{name}/labels/{label}",
)
VERSION_HEADER = "tensorkiln-version"
"""Names the version that answered. Not every body has a place for it."""


@dataclass(frozen=True)
class Services:
    settings: Settings
    gate: Gate
    observer: Observer
    store: Store
    registry: Registry
    traffic: Traffic
    warmed: asyncio.Event
    """Set once every model of `--models` is warm or has failed."""
    watchdog: Watchdog

    def unready(self) -> str | None:
        """Why this process should be sent no traffic, if it should not."""
        if self.watchdog.retiring:
            return f"this process is restarting: {self.watchdog.retiring}"
        return None if self.warmed.is_set() else "the models of --models are still being compiled"


async def _services(request: Request) -> Services:
    services: Services = request.state.services
    return services


async def _route(request: Request, name: str) -> Route:
    return route_of(name, request.path_params.get("version"))


Shared = Annotated[Services, Depends(_services)]
ModelRoute = Annotated[Route, Depends(_route)]


def needs(role: Role) -> list[Any]:
    async def admit(request: Request, services: Shared) -> None:
        services.gate.admit(request.scope["headers"], role)

    # HTTPBearer decides nothing here. It gives the OpenAPI page its field for a key.
    return [Depends(admit), Depends(HTTPBearer(auto_error=False))]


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
