"""Answers plain inference requests inside uvicorn's protocol class, with no task and no ASGI.

For a small model those two are most of a request's cost. The lane takes a request only if it is an
admitted, keep-alive POST to a warm model, on a connection with no reply outstanding. Anything else
is replayed to uvicorn untouched, so FastAPI gives every refusal and keeps pipelined replies in
order. Both lanes end in `Endpoint.submit`.
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from tensorkiln.api.context import Services
from tensorkiln.api.failures import failure
from tensorkiln.api.fastroutes import FAST_ROUTES
from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Body
from tensorkiln.protocols.oip import HEADER_LENGTH
from tensorkiln.serving.endpoint import Endpoint
from tensorkiln.serving.registry import Route, route_of

_HEADER_LENGTH = HEADER_LENGTH.encode()
_CONTENT_LENGTH = (b"Content-Length", b"content-length")
_NOT_PLAIN = {b"expect", b"transfer-encoding", b"content-encoding", b"upgrade"}

_OK = STATUS_LINE[200] + b"content-length: %d\r\ncontent-type: "
_JSON_HEAD = _OK + b"application/json\r\n"
_BINARY_HEAD = _OK + b"application/octet-stream\r\n" + _HEADER_LENGTH + b": %d\r\n"
_COPY_BYTES = 1 << 14


class _Turn:
    """Stands where uvicorn keeps a request's cycle, so that it queues and shuts down around us."""

    def __init__(self) -> None:
        self.response_complete = True
        self.response_started = False
        self.disconnected = False
        self.keep_alive = True
        self.message_event = asyncio.Event()


class FastLane(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._services: Services = self.app_state["services"]
        self._warm = self._services.registry.warm
        self._turn = _Turn()
        self._url = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._length: bytes | None = None
        self._most_bytes = int(self._services.settings.max_request)
        self._chunks: list[bytes] = []
        # Set while the body of a request that this lane took is arriving.
        self._endpoint: Endpoint | None = None
        # A client tends to send the same head every time, and it earns the same verdict.
        self._last_head: tuple[bytes, list[tuple[bytes, bytes]]] | None = None
        self._route: Route | None = None
        self._json_length: int | None = None
        self._active = False
        self._idle_check: asyncio.TimerHandle | None = None

    # One call into Python less: the end of each message makes ready for the next.
    on_message_begin = None  # type: ignore[assignment]

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        # Kept apart, because it is what differs between one request's head and the next.
        if name in _CONTENT_LENGTH:
            self._length = value
        else:
            self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        head = (self._url, self._fields)
        if head != self._last_head:
            self._last_head = head
            self._route = self._judge()
        parser = self.parser
        if (
            self._route is not None
            and self._length is not None
            and int(self._length) <= self._most_bytes
            and (self.cycle is None or self.cycle.response_complete)
            and not self.flow.write_paused
            and parser.get_method() == b"POST"
            and parser.should_keep_alive()
            and (endpoint := self._warm(self._route))
        ):
            self._endpoint = endpoint
            self._turn.response_complete = False
            self.cycle = cast(RequestResponseCycle, self._turn)
            return
        super().on_message_begin()
        super().on_url(self._url)
        for field in self._fields:
            super().on_header(*field)
        if self._length is not None:
            super().on_header(b"content-length", self._length)
        # Trailers may yet be added to the list, and must not join the remembered head.
        self._fields = []
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._endpoint is None:
            super().on_body(body)
        else:
            self._chunks.append(body)

    def on_message_complete(self) -> None:
        self._url, self._fields, self._length = b"", [], None
        endpoint = self._endpoint
        if endpoint is None:
            super().on_message_complete()
            return
        body = b"".join(self._chunks)
        self._endpoint = None
        self._chunks.clear()
        endpoint.submit(self._codec, (body, self._json_length), len(body), self._reply)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._endpoint = None
        self._chunks.clear()
        if self._idle_check is not None:
            self._idle_check.cancel()

    def _judge(self) -> Route | None:
        """The route, if the head is that of a plain inference request that is let in."""
        for pattern, codec in FAST_ROUTES.items():
            if path := pattern.fullmatch(self._url):
                self._codec = codec
                break
        if path is None or self.parser.get_http_version() != "1.1":
            return None
        headers = {name.lower(): value.rstrip(b" \t") for name, value in self._fields}
        if len(headers) != len(self._fields) or not _NOT_PLAIN.isdisjoint(headers):
            return None
        json_length = headers.get(_HEADER_LENGTH)
        if json_length is not None and not (json_length.isdigit() and len(json_length) < 19):
            return None
        self._json_length = None if json_length is None else int(json_length)
        try:
            self._services.gate.admit(headers.items(), "api")
            return route_of(path[1].decode(), path[2].decode() if path[2] else None)
        except KilnError:
            return None

    def _reply(self, answer: Body | Exception) -> None:
        turn, transport = self._turn, self.transport
        turn.response_complete = True
        if transport.is_closing():
            return
        if isinstance(answer, Exception):
            response = failure(answer)
            body = bytes(response.body)
            fields = (b"%s: %s\r\n" % field for field in response.raw_headers)
            head = b"".join((STATUS_LINE[response.status_code], *fields))
        else:
            body, json_length = answer
            size = len(body)
            head = _JSON_HEAD % size if json_length is None else _BINARY_HEAD % (size, json_length)
        head += b"\r\n" if turn.keep_alive else b"connection: close\r\n\r\n"
        if len(body) < _COPY_BYTES:
            transport.write(head + body)
        else:
            transport.writelines((head, body))

        self._active = True
        if not turn.keep_alive:
            transport.close()
        elif self.pipeline:
            self.on_response_complete()
        elif self._idle_check is None:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        """One timer for the connection: uvicorn's, set anew for each request, costs too much."""
        if self._active or not self.cycle.response_complete:
            self._active = False
            self._idle_check = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        elif self.cycle is cast(RequestResponseCycle, self._turn):
            self.transport.close()
        else:
            # uvicorn served the last request, so its own timer is running.
            self._idle_check = None
