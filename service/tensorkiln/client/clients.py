"""The blocking and the async client, which differ only in how they take the steps of a call."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import aclosing, closing
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar

import httpx

from tensorkiln.client import calls, transports
from tensorkiln.client.session import Session, Steps

P = ParamSpec("P")
T = TypeVar("T")
Call: TypeAlias = Callable[Concatenate[Session, P], Steps[T]]


def _blocking(call: Call[P, T]) -> Callable[Concatenate["Client", P], T]:
    @wraps(call)
    def method(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        with closing(call(self._session, *arguments, **options)) as steps:
            try:
                step = next(steps)
                while True:
                    try:
                        result = self._take(step)
                    except httpx.RequestError as error:
                        step = steps.throw(error)
                    else:
                        step = steps.send(result)
            except StopIteration as end:
                value: T = end.value
                return value

    return method


def _awaited(call: Call[P, T]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(call)
    async def method(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        with closing(call(self._session, *arguments, **options)) as steps:
            try:
                step = next(steps)
                while True:
                    try:
                        result = await self._take(step)
                    except httpx.RequestError as error:
                        step = steps.throw(error)
                    else:
                        step = steps.send(result)
            except StopIteration as end:
                value: T = end.value
                return value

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
        self._session = Session(url, key, timeout, retries, headers)
        self._transport = transport or transports.blocking_for(self._session.url)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, step: httpx.Request | float) -> httpx.Response | None:
        if not isinstance(step, httpx.Request):
            time.sleep(step)
            return None
        with closing(self._transport.handle_request(step)) as response:
            response.request = step
            response.read()
            return response

    upload = _blocking(calls.upload)
    wait = _blocking(calls.wait)
    infer = _blocking(calls.infer)
    status = _blocking(calls.status)
    metadata = _blocking(calls.metadata)
    example = _blocking(calls.example)
    models = _blocking(calls.models)
    graph = _blocking(calls.graph)
    drawing = _blocking(calls.drawing)
    optimizer = _blocking(calls.optimizer)
    optimizer_tensor = _blocking(calls.optimizer_tensor)
    aliases = _blocking(calls.aliases)
    set_alias = _blocking(calls.set_alias)
    delete_alias = _blocking(calls.delete_alias)
    delete = _blocking(calls.delete)


class AsyncClient:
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
        self._session = Session(url, key, timeout, retries, headers)
        self._transport = transport or transports.async_for(self._session.url)

    async def close(self) -> None:
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _take(self, step: httpx.Request | float) -> httpx.Response | None:
        if not isinstance(step, httpx.Request):
            await asyncio.sleep(step)
            return None
        async with aclosing(await self._transport.handle_async_request(step)) as response:
            response.request = step
            await response.aread()
            return response

    upload = _awaited(calls.upload)
    wait = _awaited(calls.wait)
    infer = _awaited(calls.infer)
    status = _awaited(calls.status)
    metadata = _awaited(calls.metadata)
    example = _awaited(calls.example)
    models = _awaited(calls.models)
    graph = _awaited(calls.graph)
    drawing = _awaited(calls.drawing)
    optimizer = _awaited(calls.optimizer)
    optimizer_tensor = _awaited(calls.optimizer_tensor)
    aliases = _awaited(calls.aliases)
    set_alias = _awaited(calls.set_alias)
    delete_alias = _awaited(calls.delete_alias)
    delete = _awaited(calls.delete)
