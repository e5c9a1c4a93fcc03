"""Answers plain inference requests inside uvicorn's protocol class, with no task and no ASGI.

For a small model those two, and the HTTP parser, are most of a request's cost. The lane takes a
request only if it is an admitted, keep-alive POST to a warm model, whose head came in one piece, on
a connection with no reply outstanding. Anything else goes to uvicorn untouched, so FastAPI gives
those refusals and keeps pipelined replies in order.

A *bare* request that came whole goes from `data_received` to `_reply_bare`, and nowhere else. That
is the path to keep short.
"""

from dataclasses import dataclass
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from tensorkiln.api.compression import compress
from tensorkiln.api.failures import error_response
from tensorkiln.api.http.connection import ENOUGH_PROGRESS, Connection, open_head
from tensorkiln.api.http.heads import Head, HeadReader
from tensorkiln.api.http.names import VERSION_HEADER
from tensorkiln.api.inference import ArrivingBody
from tensorkiln.api.observer import REQUEST_ID, Observation
from tensorkiln.errors import Overloaded
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH
from tensorkiln.protocols.codec import ReplyBody
from tensorkiln.protocols.pieces import Content, pieces_of
from tensorkiln.serving.call import Call
from tensorkiln.serving.converter import AT_ONCE_TEXT
from tensorkiln.serving.endpoint import Endpoint

_OK = STATUS_LINE[200] + VERSION_HEADER.encode() + b": %d\r\ncontent-length: %d\r\ncontent-type: "
_JSON_HEAD = _OK + b"application/json\r\n"
_BINARY_HEAD = _OK + b"application/octet-stream\r\n" + HEADER_LENGTH.encode() + b": %d\r\n"
_JSON_REPLY = _JSON_HEAD + b"\r\n%s"
_BINARY_REPLY = _BINARY_HEAD + b"\r\n%s"
_SMALL_REPLY_BYTES = 1 << 14
"""Up to here a copy costs less than a second buffer, and compressing less than a thread."""
_CLIENT_LEFT = 499


@dataclass(slots=True)
class _Unfinished:
    """A request whose body is still arriving. One that is refused is only counted off."""

    body: ArrivingBody
    missing: int
    refusal: Overloaded | None = None

    def admit(self) -> None:
        try:
            self.body.endpoint.admit(self.missing)
        except Overloaded as refusal:
            self.refusal = refusal.with_traceback(None)

    def add(self, piece: bytes) -> None:
        self.missing -= len(piece)
        if not self.refusal:
            try:
                self.body.add(piece)
            except Overloaded as refusal:
                self.refusal = refusal.with_traceback(None)
                self.body.release()


class FastLane(Connection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        heads: HeadReader = self.app_state["heads"]
        self._known_heads, self._read_head = heads.known, heads.read
        self._warm = self.services.registry.warm
        self._own_cycle = self.cycle
        # The rest are of the request that is in the lane.
        self._head: Head
        self._version = 0
        self._unfinished: _Unfinished | None = None
        self._observation: Observation | None = None
        self._call: Call | None = None

    def data_received(self, data: bytes) -> None:
        if self.receiving or not self.cycle.response_complete or self.flow.write_paused:
            if self._unfinished:
                self._receive(self._unfinished, data)
            else:
                super().data_received(data)
            return
        text, ended, body = data.partition(b"\r\n\r\n")
        head = ended and (self._known_heads.get(text) or self._read_head(text))
        if not head or not (endpoint := self._warm(head.route)):
            super().data_received(data)
            return
        self.cycle, self._head, self._version = self._own_cycle, head, endpoint.number
        self._own_cycle.response_complete = False
        if not head.bare or len(body) != head.length:
            self._begin(endpoint, body)
        elif not endpoint.offer(head.codec, body, head.json_length, self._reply_bare):
            message = body, head.json_length
            self._call = endpoint.submit(head.codec, message, len(body), self._reply_bare)

    def _reply_bare(self, answer: ReplyBody | Exception) -> None:
        cycle, transport = self._own_cycle, self.transport
        if transport.is_closing():
            return
        if isinstance(answer, Exception) or self.pipeline or not cycle.keep_alive:
            self._reply(answer)
            return
        cycle.response_complete = True
        self.progress, self._call = ENOUGH_PROGRESS, None
        body, json_length = answer
        if len(body) > _SMALL_REPLY_BYTES:
            self._write(answer)
        elif json_length is None:
            transport.write(_JSON_REPLY % (self._version, len(body), body))
        else:
            transport.write(_BINARY_REPLY % (self._version, len(body), json_length, body))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._call:
            self._call.abandon()
        if self._unfinished:
            self._unfinished.body.release()
        if self._observation:
            self._observation.end(_CLIENT_LEFT, self._head.template)
        self._call = self._unfinished = self._observation = None

    def _begin(self, endpoint: Endpoint, data: bytes) -> None:
        length = self._head.length
        if self._head.observed:
            self._observe()
        if len(data) == length:
            self._submit(endpoint, data)
            return
        self._unfinished = _Unfinished(ArrivingBody(endpoint, self.services.traffic.room), length)
        self.receiving, self.progress = True, ENOUGH_PROGRESS
        if length > max(len(data), AT_ONCE_TEXT):
            self._unfinished.admit()
        self._receive(self._unfinished, data)

    def _receive(self, request: _Unfinished, data: bytes) -> None:
        self.progress += len(data)
        piece, pipelined = data[: request.missing], data[request.missing :]
        request.add(piece)
        if request.missing:
            return
        self.receiving, self._unfinished = False, None
        if request.refusal:
            self._reply(request.refusal)
        else:
            body = request.body.joined()
            request.body.release()
            self._submit(request.body.endpoint, body)
        if pipelined and not self.transport.is_closing():
            super().data_received(pipelined)

    def _submit(self, endpoint: Endpoint, body: bytes) -> None:
        head = self._head
        if not (head.express and endpoint.offer(head.codec, body, head.json_length, self._reply)):
            message = body, head.json_length
            self._call = endpoint.submit(head.codec, message, len(body), self._reply)

    def _reply(self, answer: ReplyBody | Exception) -> None:
        """Write the answer, once a refusal has been paced or a result compressed."""
        if isinstance(answer, Exception):
            if delay := self.refusals.delay(answer):
                self.loop.call_later(delay, self._write, answer.with_traceback(None))
            else:
                self._write(answer)
        elif not (coding := self._head.reply_coding):
            self._write(answer)
        elif len(answer[0]) <= _SMALL_REPLY_BYTES:
            self._write((compress(answer[0], coding), answer[1]))
        else:
            work = self.loop.run_in_executor(None, compress, answer[0], coding)
            work.add_done_callback(lambda done: self._write((done.result(), answer[1])))

    def _write(self, answer: ReplyBody | Exception) -> None:
        cycle, transport = self._own_cycle, self.transport
        if transport.is_closing():
            return
        status, head, body = self._render(answer)
        if observation := self._observation:
            if self._call:
                observation.fields.update(self._call.timings())
            observation.end(status, self._head.template)
            head += f"{REQUEST_ID}: {observation.id}\r\n".encode()
        self._call = self._observation = None
        cycle.response_complete, self.progress = True, ENOUGH_PROGRESS
        head += b"\r\n" if cycle.keep_alive else b"connection: close\r\n\r\n"
        if len(body) <= _SMALL_REPLY_BYTES:
            transport.write(head + bytes(body))
        else:
            transport.writelines((head, *pieces_of(body)))
        if not cycle.keep_alive:
            transport.close()
        elif self.pipeline:
            self.on_response_complete()

    def _render(self, answer: ReplyBody | Exception) -> tuple[int, bytes, Content]:
        """The status, a head that is open for more fields, and the body."""
        if isinstance(answer, Exception):
            with self._observation or self._observe():
                response = error_response(answer)
            return response.status_code, open_head(response), bytes(response.body)
        body, json_length = answer
        if json_length is None:
            head = _JSON_HEAD % (self._version, len(body))
        else:
            head = _BINARY_HEAD % (self._version, len(body), json_length)
        if coding := self._head.reply_coding:
            head += b"content-encoding: %s\r\n" % coding.encode()
        return 200, head, body

    def _observe(self) -> Observation:
        head = self._head
        self._observation = self.services.observer.begin(head.url, head.fields)
        self._observation.fields.update(model=head.route[0], version=str(self._version))
        return self._observation
