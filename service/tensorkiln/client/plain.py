"""Plain HTTP/1.1 to one server.

httpx's own transport parses in Python, and that costs more than sending an image does.
"""

import os
import select
import socket
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import cast

import httptools
import httpx

from tensorkiln.client.bodies import Body
from tensorkiln.client.waiting import Waiting

# Short of any server's or proxy's patience, so that none closes a connection as it is reused.
_IDLE_SECONDS = 4
# Past these, a refusal that comes early is worth looking for between blocks.
_FEW_BLOCKS = 4


class PlainHttp:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._idle = waiting, _Idle()

    async def send(self, request: httpx.Request) -> httpx.Response:
        link = self._idle.take() or await self._waiting.call(self._connect, request)
        reply, reusable = _Reply(), False
        try:
            sent = await self._write(link, request)
            while not reply.complete:
                reply.feed(await self._waiting.receive(link))
            reusable = sent and reply.keep_alive
        except OSError as error:
            kind = httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError
            raise kind(error.strerror or str(error)) from error
        finally:
            if reusable:
                self._idle.put(link)
            else:
                link.close()
        return reply.response()

    async def close(self) -> None:
        self._idle.close()

    def _connect(self, request: httpx.Request) -> socket.socket:
        address = (request.url.raw_host.decode(), request.url.port or 80)
        try:
            link = socket.create_connection(address, request.extensions["timeout"]["connect"])
        except OSError as error:
            raise httpx.ConnectError(error.strerror or str(error)) from error
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._waiting.prepare(link)
        return link

    async def _write(self, link: socket.socket, request: httpx.Request) -> bool:
        """False if the server answered or hung up before it had the whole request."""
        body, count = cast(Body, request.stream), 0
        read = partial(next, body.blocks(_head_of(request)), b"")
        with suppress(ConnectionError):
            while block := await self._waiting.call(read) if body.on_disk else read():
                if (count := count + 1) > _FEW_BLOCKS and _has_spoken(link):
                    return False
                await self._waiting.send(link, block)
            return True
        return False


def _head_of(request: httpx.Request) -> bytes:
    fields = b"".join([b"%s: %s\r\n" % field for field in request.headers.raw])
    return b"%s %s HTTP/1.1\r\n%s\r\n" % (request.method.encode(), request.url.raw_path, fields)


class _Reply:
    """Collects one response. The `on_` methods are for the parser."""

    def __init__(self) -> None:
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self._status = 0
        self.on_body = self._chunks.append
        self.complete = self.keep_alive = False
        self._parser = httptools.HttpResponseParser(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        if self._status < 200:
            self._status = 0
            self._headers.clear()
        else:
            self.complete, self.keep_alive = True, self._parser.should_keep_alive()

    def feed(self, data: bytes) -> None:
        """No data means that the server has closed the connection."""
        if data:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                raise httpx.RemoteProtocolError(f"the answer is not HTTP ({error})") from None
            return
        names = {name.lower() for name, _ in self._headers}
        if not self._status or names & {b"content-length", b"transfer-encoding"}:
            raise httpx.RemoteProtocolError("it was closed before the answer had arrived")
        self.complete = True

    def response(self) -> httpx.Response:
        # The parser refers back to this, and would keep the body until the collector came.
        del self._parser
        stream = httpx.ByteStream(b"".join(self._chunks))
        response = httpx.Response(self._status, headers=self._headers, stream=stream)
        response.read()
        return response


class _Idle:
    """Connections that may be used again. Safe between threads."""

    def __init__(self) -> None:
        self._links: deque[tuple[socket.socket, float, int]] = deque()

    def put(self, link: socket.socket) -> None:
        self._links.append((link, time.monotonic() + _IDLE_SECONDS, os.getpid()))

    def take(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                link, until, process = self._links.pop()
                # After a fork, two processes on one connection would read each other's answers.
                if time.monotonic() < until and process == os.getpid() and not _has_spoken(link):
                    return link
                link.close()
        return None

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._links.pop()[0].close()


def _has_spoken(link: socket.socket) -> bool:
    """Whether the server has sent something or hung up."""
    poll = select.poll()
    poll.register(link, select.POLLIN)
    return bool(poll.poll(0))
