"""One model version, ready to answer: the path that every request takes, in every protocol."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import msgspec

from tensorkiln.errors import DeadlineExceeded, KilnError, Overloaded, TooLarge
from tensorkiln.facade import Binding
from tensorkiln.protocols.codec import Body, Codec, Contract, Decoded, OtherSignature
from tensorkiln.serving.batcher import Batcher, Job, Result
from tensorkiln.serving.converter import AT_ONCE_TEXT, ON_LOOP_BYTES, Converter, Helpers
from tensorkiln.serving.counters import PENDING, PENDING_BYTES, Tally
from tensorkiln.serving.express import Express
from tensorkiln.serving.limits import Deadlines, Room
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.settings import Settings
from tensorkiln.store.versions import Version
from tensorkiln.tensors import Tensors

Message = TypeVar("Message")
Answer = TypeVar("Answer")

_TEXT_PER_VALUE = 10


@dataclass(frozen=True, slots=True)
class Commons:
    """What the endpoints of a process share."""

    settings: Settings
    scheduler: Scheduler
    room: Room
    deadlines: Deadlines
    helpers: Helpers


class Abandoned(Exception):
    """The client has gone."""


@dataclass(frozen=True)
class _Bound:
    """A codec for the tensors as the engine knows them, where clients know them otherwise."""

    codec: Codec[Body, Body]
    binding: Binding

    def decode(self, message: Body) -> Decoded:
        request = self.codec.decode(message)
        request.inputs = self.binding.inward(request.inputs)
        return request

    def encode(self, outputs: Tensors, form: Any) -> Body:
        return self.codec.encode(self.binding.outward(outputs), form)


class Endpoint:
    """Holding one pins its engine, so a request in flight outlives a swap or a delete."""

    def __init__(self, version: Version, batcher: Batcher, commons: Commons, tally: Tally) -> None:
        self.name, self.number = version.name, version.number
        self.platform = f"{batcher.info.runtime}_{version.format}"
        self.binding = version.binding()
        self.signature = self.binding.signature if self.binding else batcher.signature
        self.batcher, self.commons, self.tally = batcher, commons, tally
        self.contract = Contract(
            version.name,
            str(version.number),
            self.signature,
            version.signature_name,
            batcher.info.runtime,
            batcher.info.batching,
            commons.settings.max_elements,
        )
        self.converter = Converter(self.contract, commons.helpers)
        self.takes_strings = any(spec.datatype == "BYTES" for spec in self.signature.inputs)
        self.other_signature: Callable[[str], Endpoint]
        """The registry sets it. It raises for a signature that is not served."""
        self._longest_wait = min(commons.settings.max_wait, commons.settings.request_timeout / 2)
        self._codecs: dict[type, Codec[Any, Any]] = {}
        self._expresses: dict[type, Express] = {}

    def admit(self, size: int) -> None:
        """Raise if a request of this size would be refused. It need not have arrived yet."""
        commons, cells = self.commons, self.tally.cells
        try:
            if cells[PENDING] >= commons.settings.max_queue:
                raise self.overloaded("requests (--max-queue)")
            if commons.scheduler.wait(self.batcher, cells[PENDING]) > self._longest_wait:
                raise self.overloaded("work (--max-wait)")
            commons.room.check(size, kin=cells[PENDING_BYTES])
        except Overloaded:
            self.tally.failed("overloaded", 0)
            raise

    def hold(self, size: int, arrived: int) -> None:
        """Take room for the next piece of a body, or raise. The caller gives it back."""
        try:
            self.commons.room.check(size, mine=arrived)
        except Overloaded:
            self.tally.failed("overloaded", 0)
            raise
        self.commons.room.held += size

    def overloaded(self, what: str) -> Overloaded:
        return Overloaded(f"the queue of {self.name!r} is full of {what}; try again shortly")

    def submit(
        self,
        kind: type[Codec[Message, Answer]],
        message: Message,
        size: int,
        reply: Callable[[Answer | Exception], None],
        came: float | None = None,
    ) -> "Call | None":
        """Call `reply` once, maybe at once. It must not raise. Return the call if it goes on.

        `came` is the moment from which the deadline counts, if that is not now.
        """
        try:
            self.admit(size)
        except Overloaded as refusal:
            reply(refusal)
            return None
        call = Call(self, self.codec(kind), message, size, reply, came or monotonic())
        call.begin()
        return call if call.reply else None

    def offer(
        self,
        kind: type[Codec[Body, Body]],
        body: bytes,
        json_length: int | None,
        reply: Callable[[Body | Exception], None],
    ) -> bool:
        """Take a small request by the express, if it is of a kind that goes that way."""
        express = self._expresses.get(kind)
        if express is None:
            codec = self.codec(kind)
            express = self._expresses[kind] = Express(
                _Bound(codec, self.binding) if self.binding else codec,
                self.batcher,
                self.commons.scheduler,
                self.tally,
            )
        for load in express.loads:
            if (
                json_length == load.json_length
                and body.startswith(load.prefix)
                and body.endswith(load.suffix)
                and (not load.picky or body.count(b",") == load.commas)
            ):
                if not load.bodies:
                    express.leave_soon(load, partial(self.submit, kind))
                load.bodies.append(body)
                load.replies.append(reply)
                return True
        express.consider((body, json_length), self.commons.settings.max_response)
        return False

    def codec(self, kind: type[Codec[Any, Any]]) -> Codec[Any, Any]:
        return self._codecs.get(kind) or self._codecs.setdefault(kind, kind(self.contract))


class Call(msgspec.Struct, eq=False):
    """A request that was let in. It is decoded, run and encoded, unless it ends sooner."""

    endpoint: Endpoint
    codec: Codec[Any, Any]
    message: Any
    size: int
    reply: Callable[[Any], None] | None
    """None once the call has ended."""
    came: float
    deadline: float = 0
    queued: float = 0
    form: Any = None
    binary: bool = False
    job: Job | None = None
    conversion: asyncio.Task[None] | None = None

    def begin(self) -> None:
        endpoint, message, size = self.endpoint, self.message, self.size
        commons, cells = endpoint.commons, endpoint.tally.cells
        cells[PENDING] += 1
        cells[PENDING_BYTES] += size
        commons.room.held += size
        self.deadline = self.came + commons.settings.request_timeout
        commons.deadlines.add(self)
        if size > AT_ONCE_TEXT:
            text = _text_in(message, endpoint.takes_strings)
            if text > AT_ONCE_TEXT or size > ON_LOOP_BYTES:
                work = endpoint.converter.convert(self.codec, "decode", (message,), size, text)
                self._convert(work, self._decoded)
                return
        try:
            self._decoded(self.codec.decode(message))
        except Exception as error:
            self._fail(error)

    def abandon(self) -> None:
        """Stop the work, and give no reply."""
        if self.reply:
            self.reply = _ignore
            self._fail(Abandoned())

    def expire(self) -> None:
        seconds = self.deadline - self.came
        self._fail(DeadlineExceeded(f"there was no answer within the deadline of {seconds:.6g} s"))

    def timings(self) -> dict[str, float]:
        if not (self.job and self.job.ended):
            return {}
        return {
            "queue_ms": round(1000 * (self.job.started - self.queued), 3),
            "compute_ms": round(1000 * (self.job.ended - self.job.started), 3),
        }

    def _decoded(self, request: Decoded) -> None:
        endpoint = self.endpoint
        self.queued = monotonic()
        if request.timeout:
            self._shorten(request.timeout, first=request.priority == 1)
        self.message, self.form, self.binary = None, request.form, request.binary
        inputs = endpoint.binding.inward(request.inputs) if endpoint.binding else request.inputs
        self.job = endpoint.commons.scheduler.submit(
            endpoint.batcher, inputs, self._ran, request.priority
        )

    def _shorten(self, timeout: float, *, first: bool) -> None:
        endpoint, commons = self.endpoint, self.endpoint.commons
        # Were it let in, it would start just before its deadline, and the run would be wasted.
        ahead = 0 if first else endpoint.tally.cells[PENDING] - 1
        if commons.scheduler.wait(endpoint.batcher, ahead) > timeout / 2:
            raise endpoint.overloaded("more work than this request's timeout allows for")
        self.deadline = min(self.deadline, self.came + timeout)
        commons.deadlines.add(self)

    def _ran(self, outputs: Result) -> None:
        if isinstance(outputs, Exception):
            self._fail(outputs)
            return
        endpoint, size, text = self.endpoint, 0, 0
        for array in outputs.values():
            size += array.nbytes
            if not self.binary or array.dtype.hasobject:
                text += array.size * _TEXT_PER_VALUE
        try:
            self._check_size(size)
            if endpoint.binding:
                outputs = endpoint.binding.outward(outputs)
            if text > AT_ONCE_TEXT or size > ON_LOOP_BYTES:
                arguments = outputs, self.form
                work = endpoint.converter.convert(self.codec, "encode", arguments, size, text)
                self._convert(work, self._encoded)
            else:
                self._encoded(self.codec.encode(outputs, self.form))
        except Exception as error:
            self._fail(error)

    def _encoded(self, answer: Any) -> None:
        self._check_size(len(answer[0] if type(answer) is tuple else answer))
        job, now, tally = self.job, monotonic(), self.endpoint.tally
        assert job
        if now > self.deadline:
            self.expire()
            return
        tally.served(1, job.rows, self.came, self.queued, job.started, job.ended, now)
        if job.batch_rows:
            tally.batch(job.batch_rows)
        self._end(answer)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.endpoint.commons.settings.max_response):
            raise TooLarge(
                f"the answer takes {size} bytes, over the limit of {limit} that --max-response sets"
            )

    def _convert(self, work: Coroutine[Any, Any, Any], then: Callable[[Any], None]) -> None:
        def converted(task: asyncio.Task[Any]) -> None:
            if not task.cancelled():
                self.conversion = None
                try:
                    result = task.result()
                    if self.reply:
                        then(result)
                except Exception as error:
                    self._fail(error)

        self.conversion = asyncio.create_task(work)
        self.conversion.add_done_callback(converted)

    def _fail(self, error: Exception) -> None:
        if not self.reply:
            return
        endpoint = self.endpoint
        if isinstance(error, OtherSignature):
            self._move(error.args[0])
            return
        if self.job and self.job.done:
            endpoint.commons.scheduler.withdraw(endpoint.batcher, self.job)
        if self.conversion:
            self.conversion.cancel()
            self.conversion = None
        endpoint.tally.failed(_outcome(error), monotonic() - self.came)
        self._end(error)

    def _move(self, signature: str) -> None:
        """Start again at the endpoint of another signature of the same version."""
        try:
            other = self.endpoint.other_signature(signature)
        except KilnError as error:
            self._fail(error)
            return
        self._leave()
        self.endpoint, self.codec = other, other.codec(type(self.codec))
        self.begin()

    def _end(self, answer: Any) -> None:
        reply, self.reply = self.reply, None
        assert reply
        self._leave()
        reply(answer)

    def _leave(self) -> None:
        commons, cells = self.endpoint.commons, self.endpoint.tally.cells
        cells[PENDING] -= 1
        cells[PENDING_BYTES] -= self.size
        commons.room.held -= self.size
        commons.deadlines.discard(self)


def _text_in(message: Any, strings: bool) -> int:
    """The bytes of a message that have to be parsed. gRPC's has been parsed already."""
    if type(message) is not tuple:
        return 0
    body, json_length = message
    return len(body) if strings or json_length is None else int(json_length)


def _outcome(error: Exception) -> str:
    if isinstance(error, Overloaded | DeadlineExceeded):
        return error.code
    if isinstance(error, Abandoned):
        return "cancelled"
    return "invalid" if isinstance(error, KilnError) and error.status < 500 else "error"


def _ignore(_: object) -> None:
    pass
