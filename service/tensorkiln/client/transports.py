"""httpx transports for plain HTTP to one server.

httpx's own parses in Python, and that costs more than sending an image does. It still serves for
TLS and for proxies.
"""

import asyncio
import socket
import sys
import urllib.request
from contextlib import suppress
from typing import cast

import httpx

from tensorkiln.client.bodies import Body
from tensorkiln.client.wire import Idle, Reply, has_spoken, head_of

_READ_BYTES = 1 << 16
# Past these, a refusal that comes early is worth looking for between blocks.
_FEW_BLOCKS = 4


def blocking_for(url: httpx.URL) -> httpx.BaseTransport:
    return PlainTransport() if _is_plain(url) else httpx.HTTPTransport(proxy=_proxy_for(url))


def async_for(url: httpx.URL) -> httpx.AsyncBaseTransport:
    if _is_plain(url):
        return AsyncPlainTransport()
    return httpx.AsyncHTTPTransport(proxy=_proxy_for(url))


def _is_plain(url: httpx.URL) -> bool:
    # Windows has no poll().
    return url.scheme == "http" and not _proxy_for(url) and sys.platform != "win32"


def _proxy_for(url: httpx.URL) -> str | None:
    if url.host in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(url.host):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


class PlainTransport(httpx.BaseTransport):
    def __init__(self) -> None:
        self._idle = Idle()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        link, reply = self._idle.take() or _connect(request), Reply()
        reusable = False
        try:
            link.settimeout(request.extensions["timeout"]["read"])
            sent = self._send(link, request)
            while not reply.complete:
                reply.feed(link.recv(_READ_BYTES))
            reusable = sent and reply.keep_alive
        except OSError as error:
            raise _broken(error) from error
        finally:
            self._idle.put(link) if reusable else link.close()
        return reply.response()

    def _send(self, link: socket.socket, request: httpx.Request) -> bool:
        """False if the server answered or hung up before it had the whole request."""
        with suppress(ConnectionError):
            for count, block in enumerate(cast(Body, request.stream).after(head_of(request))):
                if count > _FEW_BLOCKS and has_spoken(link):
                    return False
                link.sendall(block)
            return True
        return False

    def close(self) -> None:
        self._idle.close()


class AsyncPlainTransport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._idle = Idle()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        link, reply = self._idle.take() or await asyncio.to_thread(_connect, request), Reply()
        loop, seconds = asyncio.get_running_loop(), request.extensions["timeout"]["read"]
        reusable = False
        try:
            link.setblocking(False)
            sent = await self._send(link, request, seconds)
            while not reply.complete:
                async with asyncio.timeout(seconds):
                    reply.feed(await loop.sock_recv(link, _READ_BYTES))
            reusable = sent and reply.keep_alive
        except OSError as error:
            raise _broken(error) from error
        finally:
            self._idle.put(link) if reusable else link.close()
        return reply.response()

    async def _send(self, link: socket.socket, request: httpx.Request, seconds: float) -> bool:
        count = 0
        with suppress(ConnectionError):
            async for block in cast(Body, request.stream).after_async(head_of(request)):
                if (count := count + 1) > _FEW_BLOCKS and has_spoken(link):
                    return False
                async with asyncio.timeout(seconds):
                    await asyncio.get_running_loop().sock_sendall(link, block)
            return True
        return False

    async def aclose(self) -> None:
        self._idle.close()


def _connect(request: httpx.Request) -> socket.socket:
    address = (request.url.raw_host.decode(), request.url.port or 80)
    try:
        link = socket.create_connection(address, request.extensions["timeout"]["connect"])
    except OSError as error:
        raise httpx.ConnectError(error.strerror or str(error)) from error
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _broken(error: OSError) -> httpx.TransportError:
    kind = httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError
    return kind(error.strerror or str(error))
