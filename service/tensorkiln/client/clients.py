"""The async client, and the blocking one, which runs the same calls to their end."""

from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import httpx

from tensorkiln.client.calls import Calls
from tensorkiln.client.session import Session
from tensorkiln.client.waiting import Blocking, OnLoop, finish

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    call: Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(call)
    def method(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        return finish(call(self._calls, *arguments, **options))

    return method


class Client:
    """Talks to one server, and may be shared between threads.

    `url` and `key` default to TENSORKILN_URL and TENSORKILN_KEY. `timeout` is the seconds that the
    server may stay silent.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float | None = 300,
        retries: int = 3,
        headers: Mapping[str, str] | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._calls = Calls(Session(url, key, Blocking(timeout), retries, headers, transport))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    upload = _blocking(Calls.upload)
    wait = _blocking(Calls.wait)
    infer = _blocking(Calls.infer)
    status = _blocking(Calls.status)
    metadata = _blocking(Calls.metadata)
    example = _blocking(Calls.example)
    models = _blocking(Calls.models)
    graph = _blocking(Calls.graph)
    drawing = _blocking(Calls.drawing)
    optimizer = _blocking(Calls.optimizer)
    optimizer_tensor = _blocking(Calls.optimizer_tensor)
    aliases = _blocking(Calls.aliases)
    set_alias = _blocking(Calls.set_alias)
    delete_alias = _blocking(Calls.delete_alias)
    delete = _blocking(Calls.delete)
    close = _blocking(Calls.close)


class AsyncClient(Calls):
    """The same as `Client`, for asyncio."""

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float | None = 300,
        retries: int = 3,
        headers: Mapping[str, str] | None = None,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        super().__init__(Session(url, key, OnLoop(timeout), retries, headers, transport))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
