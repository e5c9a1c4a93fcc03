"""HTTP/1.1 as bytes, and the sockets that wait between requests."""

import os
import select
import socket
import time
from collections import deque
from contextlib import suppress

import httptools
import httpx

# Short of any server's or proxy's patience, so that none closes a connection as it is reused.
_IDLE_SECONDS = 4


def head_of(request: httpx.Request) -> bytes:
    fields = b"".join([b"%s: %s\r\n" % field for field in request.headers.raw])
    return b"%s %s HTTP/1.1\r\n%s\r\n" % (request.method.encode(), request.url.raw_path, fields)


class Reply:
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
        stream = httpx.ByteStream(b"".join(self._chunks))
        # The parser refers back to this, and would keep the body until the collector came.
        del self._parser
        return httpx.Response(self._status, headers=self._headers, stream=stream)


class Idle:
    """Connections that may be used again. Safe between threads."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[socket.socket, float, int]] = deque()

    def put(self, link: socket.socket) -> None:
        self._waiting.append((link, time.monotonic() + _IDLE_SECONDS, os.getpid()))

    def take(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                link, until, process = self._waiting.pop()
                # After a fork, two processes on one connection would read each other's answers.
                if time.monotonic() < until and process == os.getpid() and not has_spoken(link):
                    return link
                link.close()
        return None

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._waiting.pop()[0].close()


def has_spoken(link: socket.socket) -> bool:
    """Whether the server has sent something or hung up."""
    poll = select.poll()
    poll.register(link, select.POLLIN)
    return bool(poll.poll(0))
