"""Answers plain inference requests inside uvicorn's protocol class, with no task and no ASGI.

For a small model those two, and the HTTP parser, are most of a request's cost. The lane takes a
request only if it is an admitted, keep-alive POST to a warm model, whose head came in one piece, on
a connection with no reply outstanding. Anything else goes to uvicorn untouched, so FastAPI gives
those refusals and keeps pipelined replies in order.
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from tensorkiln.api.compression import compress
from tensorkiln.api.failures import failure, on_the_wire
from tensorkiln.api.http import heads
from tensorkiln.api.http.connection import ACTIVE, Connection
from tensorkiln.api.observer import Visit
from tensorkiln.api.routes.replies import VERSION
from tensorkiln.errors import Overloaded
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH
from tensorkiln.protocols.codec import ReplyBody
from tensorkiln.protocols.pieces import Content, pieces_of
from tensorkiln.serving.call import Call
from tensorkiln.serving.converter import AT_ONCE_TEXT
from tensorkiln.serving.endpoint import Endpoint

_OK = STATUS_LINE[200] + VERSION.encode() + b": %d\r\ncontent-length: %d\r\ncontent-type: "
_JSON_HEAD = _OK + b"application/json\r\n"
_BINARY_HEAD = _OK + b"application/octet-stream\r\n" + HEADER_LENGTH.encode() + b": %d\r\n"
_JSON_REPLY = _JSON_HEAD + b"\r\n%s"
_BINARY_REPLY = _BINARY_HEAD + b"\r\n%s"
_COPY_BYTES = 1 << 14
_CLIENT_LEFT = 499
# Clients that retry at once would take the cores from the work that they are waiting for.
_REFUSAL_SECONDS, _PROMPT_REFUSALS = 0.1, 10


class _Turn:
    """Stands where uvicorn keeps a request's cycle, so that it queues and shuts down around us."""

    def __init__(self) -> None:
        self.response_complete = True
        self.response_started = self.disconnected = self.waiting_for_100_continue = False
        self.keep_alive = True
        self.message_event = asyncio.Event()


class _Exchange:
    """A request in the lane that is not bare, or did not come in one piece."""

    __slots__ = ("chunks", "endpoint", "head", "missing", "refusal", "visit")

    def __init__(self, head: heads.Head, endpoint: Endpoint, visit: Visit | None) -> None:
        self.head, self.endpoint, self.visit = head, endpoint, visit
        self.chunks: list[bytes] = []
        self.missing = head.length
        self.refusal: Overloaded | None = None


class FastLane(Connection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._warm = self.services.registry.warm
        self._turn = cast(RequestResponseCycle, _Turn())
        self.cycle = self._turn
        self._head: heads.Head
        self._version = 0
        self._exchange: _Exchange | None = None
        self._call: Call | None = None
        self._next_refusal = 0.0

    def data_received(self, data: bytes) -> None:
        if self.receiving or not self.cycle.response_complete or self.flow.write_paused:
            if self._exchange and self._exchange.missing:
                self._receive(self._exchange, data)
            else:
                super().data_received(data)
            return
        text, ended, body = data.partition(b"\r\n\r\n")
        head = ended and (heads.KNOWN.get(text) or heads.judge(text, self.services))
        if not head or not (endpoint := self._warm(head.route)):
            super().data_received(data)
            return
        self.cycle, self._head, self._version = self._turn, head, endpoint.number
        self._turn.response_complete = False
        if not head.bare or len(body) != head.length:
            self._begin(head, endpoint, body)
        elif not endpoint.offer(head.codec, body, head.json_length, self._reply_bare):
            message = body, head.json_length
            self._call = endpoint.submit(head.codec, message, len(body), self._reply_bare)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._call:
            self._call.abandon()
            self._call = None
        if exchange := self._exchange:
            self._exchange = None
            self._release(exchange)
            if exchange.visit:
                endpoint = exchange.endpoint
                exchange.visit.answered(_CLIENT_LEFT, endpoint.name, endpoint.number)

    def _begin(self, head: heads.Head, endpoint: Endpoint, data: bytes) -> None:
        visit = self.services.observer.begin(head.url, head.fields) if head.observed else None
        self._exchange = exchange = _Exchange(head, endpoint, visit)
        if len(data) == head.length:
            exchange.missing = 0
            self._submit(exchange, data)
            return
        self.receiving, self.progress = True, ACTIVE
        if head.length > max(len(data), AT_ONCE_TEXT):
            try:
                endpoint.admit(head.length)
            except Overloaded as refusal:
                exchange.refusal = refusal.with_traceback(None)
        self._receive(exchange, data)

    def _receive(self, exchange: _Exchange, data: bytes) -> None:
        """Keep a piece of the body or, if the request is refused, just count it."""
        self.progress += len(data)
        piece, rest = data[: exchange.missing], data[exchange.missing :]
        if not exchange.refusal:
            try:
                exchange.endpoint.hold(len(piece), exchange.head.length - exchange.missing)
                exchange.chunks.append(piece)
            except Overloaded as refusal:
                exchange.refusal = refusal.with_traceback(None)
                self._release(exchange)
        exchange.missing -= len(piece)
        if exchange.missing:
            return
        self.receiving = False
        if exchange.refusal:
            self._reply(exchange.refusal)
        else:
            body = b"".join(exchange.chunks)
            self._release(exchange)
            self._submit(exchange, body)
        if rest and not self.transport.is_closing():
            super().data_received(rest)

    def _release(self, exchange: _Exchange) -> None:
        self.services.traffic.room.held -= sum(map(len, exchange.chunks))
        exchange.chunks.clear()

    def _submit(self, exchange: _Exchange, body: bytes) -> None:
        head = exchange.head
        message, reply = (body, head.json_length), self._compress if head.coding else self._reply
        if not (head.small and exchange.endpoint.offer(head.codec, *message, reply)):
            self._call = exchange.endpoint.submit(head.codec, message, len(body), reply)

    def _compress(self, answer: ReplyBody | Exception) -> None:
        assert self._head.coding
        if isinstance(answer, Exception):
            self._reply(answer)
        elif len(answer[0]) < _COPY_BYTES:
            self._reply((compress(answer[0], self._head.coding), answer[1]))
        else:
            work = self.loop.run_in_executor(None, compress, answer[0], self._head.coding)
            work.add_done_callback(lambda done: self._reply((done.result(), answer[1])))

    def _reply_bare(self, answer: ReplyBody | Exception) -> None:
        turn, transport = self._turn, self.transport
        if transport.is_closing():
            return
        if isinstance(answer, Exception) or self.pipeline or not turn.keep_alive:
            self._reply(answer)
            return
        turn.response_complete = True
        self.progress, self._call = ACTIVE, None
        body, json_length = answer
        if len(body) > _COPY_BYTES:
            self._reply(answer)
        elif json_length is None:
            transport.write(_JSON_REPLY % (self._version, len(body), body))
        else:
            transport.write(_BINARY_REPLY % (self._version, len(body), json_length, body))

    def _reply(self, answer: ReplyBody | Exception) -> None:
        if isinstance(answer, Overloaded):
            now = self.loop.time()
            earliest = now - _PROMPT_REFUSALS * _REFUSAL_SECONDS
            self._next_refusal = max(self._next_refusal, earliest) + _REFUSAL_SECONDS
            if self._next_refusal > now:
                self.loop.call_at(self._next_refusal, self._write, answer.with_traceback(None))
                return
        self._write(answer)

    def _write(self, answer: ReplyBody | Exception) -> None:
        turn, transport, exchange = self._turn, self.transport, self._exchange
        if transport.is_closing():
            return
        call, self._call, self._exchange = self._call, None, None
        turn.response_complete = True
        self.progress = ACTIVE
        visit = exchange.visit if exchange else None
        body: Content
        if isinstance(answer, Exception):
            visit = visit or self.services.observer.begin(self._head.url, self._head.fields)
            with visit:
                response = failure(answer)
            status, (head, body) = response.status_code, on_the_wire(response)
        else:
            status, (body, json_length) = 200, answer
            both = self._version, len(body)
            head = _JSON_HEAD % both if json_length is None else _BINARY_HEAD % (*both, json_length)
            if self._head.coding:
                head += b"content-encoding: %s\r\n" % self._head.coding.encode()
        if visit and (endpoint := exchange.endpoint if exchange else self._warm(self._head.route)):
            if call:
                visit.fields.update(call.timings())
            head += visit.answered(status, endpoint.name, endpoint.number)
        head += b"\r\n" if turn.keep_alive else b"connection: close\r\n\r\n"
        if len(body) < _COPY_BYTES:
            transport.write(head + bytes(body))
        else:
            transport.writelines((head, *pieces_of(body)))
        if not turn.keep_alive:
            transport.close()
        elif self.pipeline:
            self.on_response_complete()
