"""Assembles the API process."""

import asyncio
import gc
import socket
import sys
from collections.abc import AsyncIterator, Container
from contextlib import asynccontextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection

import uvicorn
from fastapi import FastAPI
from starlette.types import Lifespan

from tensorkiln import __version__
from tensorkiln.api import console, failures, metrics
from tensorkiln.api.access import Gate
from tensorkiln.api.http.fast_lane import FastLane
from tensorkiln.api.http.heads import HeadReader
from tensorkiln.api.http.middleware import Observed, Prefixed
from tensorkiln.api.observer import Observer
from tensorkiln.api.routes import (
    aliases,
    example,
    graphs,
    models,
    oip,
    optimizer,
    tfserving,
    triton,
)
from tensorkiln.api.routes.openapi import Api
from tensorkiln.api.rpc.server import serving_grpc
from tensorkiln.api.services import Services
from tensorkiln.api.traces import tracing
from tensorkiln.errors import KilnError, Unavailable
from tensorkiln.repository import layout
from tensorkiln.runtimes.target import Target
from tensorkiln.serving.counters import Boards
from tensorkiln.serving.engines.flight_recorder import FlightRecorder
from tensorkiln.serving.engines.loader import Loader
from tensorkiln.serving.registry import Registry
from tensorkiln.serving.traffic import Traffic
from tensorkiln.settings import Settings
from tensorkiln.store import Store

DRAIN_SECONDS = 20
# Longer than clients and load balancers keep a connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 75
# libuv accepts one connection a tick from each socket. A busy loop has few ticks, and a health
# check would wait for seconds behind a crowd of new clients.
_ACCEPTS_PER_TICK = 32
_IMPORT_POLL_SECONDS = 0.02


@asynccontextmanager
async def _lifespan(
    settings: Settings,
    grpc_listener: socket.socket | None,
    importing: Connection,
    boards: Boards,
    recorder: FlightRecorder,
    _: FastAPI,
) -> AsyncIterator[dict[str, object]]:
    """What it yields is the `state` of every connection and request."""
    store = Store(settings)
    target = Target.here()
    loader = Loader(settings, store, target, recorder)
    traffic = Traffic(settings, target.cores, boards)
    registry = Registry(store, target, loader, traffic)
    gate = Gate(settings.api_key, settings.admin_key)
    figures = metrics.Metrics(traffic, loader.pool, store.catalog, target.id)
    _tune_interpreter()
    with tracing() as tracer:
        observer = Observer(tracer, access_log=settings.access_log)
        services = Services(
            settings,
            gate,
            observer,
            store,
            registry,
            traffic,
            asyncio.Event(),
            loader.watchdog,
        )
        jobs = registry.watch(), _warm(services, importing), figures.keep_publishing()
        tasks = [asyncio.create_task(job) for job in jobs]
        async with serving_grpc(services, grpc_listener, DRAIN_SECONDS) as leave_grpc:
            yield {
                "services": services,
                "heads": HeadReader(services),
                "metrics": figures,
                "leave_grpc": leave_grpc,
            }
    for task in tasks:
        task.cancel()


def _tune_interpreter() -> None:
    # What start-up made lives for good, and the collector need not keep walking it.
    gc.freeze()
    # Requests in flight make no cycles, but at the default each batch would set it off.
    gc.set_threshold(20_000)
    # While a thread computes in Python, the loop waits this long for each event of a socket.
    sys.setswitchinterval(0.001)


def create_app(settings: Settings, lifespan: Lifespan[FastAPI]) -> FastAPI:
    app = Api(
        title="tensorkiln",
        version=__version__,
        lifespan=lifespan,
        servers=[{"url": settings.root_path or "/"}],
        docs_url=None,
        redoc_url=None,
        exception_handlers=dict.fromkeys(failures.HANDLED, failures.handle),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # Triton's first, or /v2/models/stats would be taken for a model.
    for routes in (
        triton,
        oip,
        tfserving,
        metrics,
        models,
        aliases,
        graphs,
        optimizer,
        example,
        console,
    ):
        app.include_router(routes.router)
    return app


async def _warm(services: Services, importing: Connection) -> None:
    """The supervisor closes `importing` when the catalog has all that `--models` holds."""
    if folder := services.settings.models:
        # Not on a thread, or a request could come before the names are known.
        with services.registry.expecting(names := layout.find_models(folder)):
            while not importing.poll():
                await asyncio.sleep(_IMPORT_POLL_SECONDS)
        for name, number in await _versions_of(names, services.store):
            # A model that fails, or is deleted meanwhile, does not keep the server unready.
            with suppress(KilnError):
                await services.registry.settled(name, number)
    services.warmed.set()


async def _versions_of(names: Container[str], store: Store) -> list[tuple[str, int]]:
    while True:
        with suppress(Unavailable):
            index = await asyncio.to_thread(store.catalog.index)
            return [(each.name, each.number) for each in index if each.name in names]
        await asyncio.sleep(1)


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The lifespan ends only once HTTP has drained, and both are to drain side by side.
        self.lifespan.state["leave_grpc"]()
        await super().shutdown(sockets)


def run_api(
    settings: Settings,
    listener: socket.socket,
    grpc_listener: socket.socket | None,
    importing: Connection,
    boards: Boards,
    recorder: FlightRecorder,
) -> None:
    lifespan = partial(_lifespan, settings, grpc_listener, importing, boards, recorder)
    config = uvicorn.Config(
        Prefixed(Observed(create_app(settings, lifespan)), settings.root_path),
        http=FastLane,
        ws="none",
        loop="uvloop",
        lifespan="on",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    # Or `dup` would make the socket block for all processes, and hang a sibling in `accept`.
    listener.setblocking(False)
    copies = [listener.dup() for _ in range(_ACCEPTS_PER_TICK - 1)]
    _Server(config).run([listener, *copies])
