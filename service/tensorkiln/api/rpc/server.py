"""Listens on `--grpc-port`, and drains."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic

from tensorkiln.api.pacing import RefusalPace
from tensorkiln.api.rpc.http2.connection import Connection
from tensorkiln.api.rpc.service import Service
from tensorkiln.api.services import Services


@asynccontextmanager
async def serving_grpc(
    services: Services, listener: socket.socket | None, drain_seconds: float
) -> AsyncIterator[Callable[[], None]]:
    """Gives the function that stops taking calls. Those that have begun get time to finish."""
    if listener is None:
        yield lambda: None
        return
    service, timeout = Service(services), services.settings.client_timeout
    connections: set[Connection] = set()

    def accept() -> Connection:
        serve = partial(service.serve, RefusalPace())
        return Connection(serve, timeout, services.traffic.room, connections)

    # A stream may be silent for ever, so it is left to TCP to notice that its client is gone.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    server = await asyncio.get_running_loop().create_server(accept, sock=listener, backlog=2048)
    deadline = 0.0

    def leave() -> None:
        nonlocal deadline
        deadline = monotonic() + drain_seconds
        server.close()
        for connection in connections:
            connection.leave()

    yield leave
    if connections:
        await asyncio.wait([each.lost for each in connections], timeout=deadline - monotonic())
