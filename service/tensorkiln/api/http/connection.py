"""An HTTP connection that does not let a slow or stalled client hold on to anything."""

import asyncio
from collections.abc import Sized
from typing import Any, cast

import httptools
from fastapi import Response
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from tensorkiln.api.failures import error_response
from tensorkiln.api.pacing import RefusalPace
from tensorkiln.api.services import Services
from tensorkiln.errors import ClientStalled, InvalidRequest, KilnError, TooLarge

_MOST_HEAD_BYTES = 1 << 16
ENOUGH_PROGRESS = 1 << 14
"""A client that moves fewer bytes within --client-timeout has stalled."""
_CHECKS_PER_TIMEOUT = 4


def open_head(response: Response) -> bytes:
    """Its status line and its fields, to which more may be added."""
    fields = (b"%s: %s\r\n" % field for field in response.raw_headers)
    return b"".join((STATUS_LINE[response.status_code], *fields))


class _Flow(FlowControl):
    """uvicorn's own reads on after every reply, however many requests are lined up already."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not self._pipeline:
            super().resume_reading()


class _StandInCycle:
    """Stands where uvicorn keeps a request's cycle, for the requests that uvicorn never sees.

    It then queues and shuts down around those as around its own.
    """

    def __init__(self) -> None:
        self.response_complete = True
        self.response_started = self.disconnected = self.waiting_for_100_continue = False
        self.keep_alive = True
        self.message_event = asyncio.Event()


class Connection(HttpToolsProtocol):
    """One slow timer watches it. uvicorn's, set anew for each request, costs too much."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.services: Services = self.app_state["services"]
        self.cycle = cast(RequestResponseCycle, _StandInCycle())
        self.refusals = RefusalPace()
        # uvicorn gives each request a copy, so that FastAPI's refusals keep the same pace.
        self.app_state = self.app_state | {"refusals": self.refusals}
        self.receiving = False
        """A request has begun to arrive, and has not ended."""
        self.progress = ENOUGH_PROGRESS
        """Bytes moved since the client was last found active. A new request counts as enough."""
        self._in_head = False
        self._field_bytes = 0
        """Those of a head or of trailers, which the parser would keep without limit."""
        self._running: RequestResponseCycle | None = None
        self._previous: RequestResponseCycle
        self._refused = False
        self._plain_head = b""
        """A head that offered another protocol, without the offer."""
        self._unread = self._held = 0
        self._quiet_seconds = 0.0
        self._period = self.services.settings.client_timeout / _CHECKS_PER_TIMEOUT

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)
        self._timer = self.loop.call_later(self._period, self._watch)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # uvicorn tells only the newest request, which may still be queued behind this one.
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        self._timer.cancel()
        self._hold(0)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self.progress += len(data)
        self._field_bytes += len(data)
        self._unset_keepalive_if_required()
        while data:
            data = self._parse(data)
        if self._field_bytes > _MOST_HEAD_BYTES:
            self._refuse(TooLarge(f"the request's headers are over {_MOST_HEAD_BYTES} bytes"))

    def _parse(self, data: bytes) -> bytes:
        """Return what is left to parse."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._refuse(InvalidRequest(f"the request is not valid HTTP: {error}"))
        except httptools.HttpParserUpgrade as stop:
            # The parser has passed over the body, so a new one starts from the head.
            head, self._plain_head = self._plain_head, b""
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            return head + data[stop.args[0] :]
        return b""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.receiving = self._in_head = True
        self._field_bytes = 0
        self.progress = ENOUGH_PROGRESS

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and (method := self.parser.get_method()) != b"CONNECT":
            # Java offers HTTP/2 by default, and the parser loses the body of a request that does.
            fields = (b"%s: %s\r\n" % field for field in self.headers if field[0] != b"upgrade")
            version = self.parser.get_http_version().encode()
            line = b"%s %s HTTP/%s\r\n" % (method, self.url, version)
            self._plain_head = b"".join((line, *fields, b"\r\n"))
            return
        self._previous = self.cycle
        super().on_headers_complete()
        self._in_head, self._field_bytes = False, 0

    def on_body(self, body: bytes) -> None:
        self._field_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()
        self.receiving, self._field_bytes = False, 0

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.progress = ENOUGH_PROGRESS
        self._hold(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._hold(0)

    def timeout_keep_alive_handler(self) -> None:
        """`_watch` closes idle connections."""

    def _hold(self, size: int) -> None:
        """Say how many bytes wait in this connection for the client."""
        self.services.traffic.room.held += size - self._held
        self._held = size

    def _watch(self) -> None:
        """Drop a client that has stalled, and close a connection that has long been idle."""
        self._timer = self.loop.call_later(self._period, self._watch)
        unread = self.transport.get_write_buffer_size()
        self.progress += abs(unread - self._unread)
        self._unread = unread
        answering = not self.cycle.response_complete
        # A client cannot send while it is not read from, or waits for leave to.
        held_back = self.flow.read_paused or (answering and self.cycle.waiting_for_100_continue)
        clients_turn = unread or (self.receiving and not held_back)
        if self.progress >= ENOUGH_PROGRESS or (answering and not clients_turn):
            self.progress, self._quiet_seconds = 0, 0
            return
        self._quiet_seconds += self._period
        timeout = self.services.settings.client_timeout
        if clients_turn and self._quiet_seconds >= timeout:
            self._drop(ClientStalled(f"the request stalled for {timeout:g} s (--client-timeout)"))
        elif not clients_turn and self._quiet_seconds >= self.timeout_keep_alive:
            self.transport.close()

    def _refuse(self, error: KilnError) -> None:
        """End the connection over its newest request, once those before it have their replies."""
        self._refused = True
        in_body = self.receiving and not self._in_head
        if in_body and self.pipeline:
            # It is queued and has not begun, so it is as if it had never come.
            self.pipeline.popleft()
            self.cycle, in_body = self._previous, False
        if in_body or self.cycle.response_complete:
            self._drop(error)
        else:
            self.cycle.keep_alive = self.receiving = False

    def _drop(self, error: KilnError) -> None:
        """End the connection now."""
        transport, cycle = self.transport, self.cycle
        cycle.disconnected = True
        if transport.is_closing() or (transport.get_write_buffer_size() and not self._refused):
            transport.abort()
            return
        # The error goes out only if the client will take it for the reply to this request.
        if self.receiving and not self._in_head:
            is_next = not (self.pipeline or cycle.response_started)
        else:
            is_next = cycle.response_complete
        if is_next:
            response = error_response(error)
            transport.write(open_head(response) + b"connection: close\r\n\r\n" + response.body)
        transport.close()
