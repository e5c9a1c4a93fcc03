"""Chooses what carries a request: our own plain HTTP, or httpx for TLS and proxies."""

import sys
import urllib.request
from contextlib import aclosing, closing
from typing import Protocol

import httpx

from tensorkiln.client.plain import PlainHttp
from tensorkiln.client.waiting import Blocking, Waiting

HttpxTransport = httpx.BaseTransport | httpx.AsyncBaseTransport


class Transport(Protocol):
    async def send(self, request: httpx.Request) -> httpx.Response:
        """The response, read in full. Faults are `httpx.RequestError`s."""

    async def close(self) -> None: ...


def transport_for(url: httpx.URL, waiting: Waiting, given: HttpxTransport | None) -> Transport:
    proxy = _proxy_for(url)
    # Windows has no poll().
    if not given and not proxy and url.scheme == "http" and sys.platform != "win32":
        return PlainHttp(waiting)
    if isinstance(waiting, Blocking):
        return _Httpx(given or httpx.HTTPTransport(proxy=proxy))
    return _AsyncHttpx(given or httpx.AsyncHTTPTransport(proxy=proxy))


def _proxy_for(url: httpx.URL) -> str | None:
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


class _Httpx:
    def __init__(self, transport: HttpxTransport) -> None:
        if not isinstance(transport, httpx.BaseTransport):
            raise TypeError("Client needs a blocking transport, such as HTTPTransport")
        self._transport = transport

    async def send(self, request: httpx.Request) -> httpx.Response:
        with closing(self._transport.handle_request(request)) as response:
            response.read()
            return response

    async def close(self) -> None:
        self._transport.close()


class _AsyncHttpx:
    def __init__(self, transport: HttpxTransport) -> None:
        if not isinstance(transport, httpx.AsyncBaseTransport):
            raise TypeError("AsyncClient needs an async transport, such as AsyncHTTPTransport")
        self._transport = transport

    async def send(self, request: httpx.Request) -> httpx.Response:
        async with aclosing(await self._transport.handle_async_request(request)) as response:
            await response.aread()
            return response

    async def close(self) -> None:
        await self._transport.aclose()
