"""The life of one request, from its admission to its reply."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec

from tensorkiln.errors import DeadlineExceeded, KilnError, Overloaded, TooLarge
from tensorkiln.protocols.codec import Decoded, Laborious, OtherSignature
from tensorkiln.serving.batch import Job, Result
from tensorkiln.serving.bound_codec import BoundCodec
from tensorkiln.serving.converter import AT_ONCE_TEXT, ON_LOOP_BYTES
from tensorkiln.serving.counters import PENDING, PENDING_BYTES
from tensorkiln.serving.limits import TRIFLE_BYTES

if TYPE_CHECKING:
    from tensorkiln.serving.endpoint import Endpoint

_TEXT_PER_VALUE = 10
_TEXT_PER_STRING = 50
"""A string takes as long to write as so many bytes of numbers."""


class Abandoned(Exception):
    """The client has gone."""


class Call(msgspec.Struct, eq=False):
    """A request that was let in. It is decoded, run and encoded, unless it ends sooner."""

    endpoint: "Endpoint"
    codec: BoundCodec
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
        traffic, cells = endpoint.traffic, endpoint.tally.cells
        cells[PENDING] += 1
        cells[PENDING_BYTES] += size
        traffic.room.held += size
        self.deadline = self.came + traffic.settings.request_timeout
        traffic.deadlines.add(self)
        text = self.codec.text_size(message) if size > AT_ONCE_TEXT else 0
        try:
            self._convert(self.codec.decode, (message,), size, text, self._decoded)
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
        self.job = endpoint.traffic.scheduler.submit(
            endpoint.batcher, request.inputs, self._ran, request.priority
        )

    def _shorten(self, timeout: float, *, first: bool) -> None:
        endpoint, traffic = self.endpoint, self.endpoint.traffic
        # Were it let in, it would start just before its deadline, and the run would be wasted.
        ahead = 0 if first else endpoint.tally.cells[PENDING] - 1
        if traffic.scheduler.wait(endpoint.batcher, ahead) > timeout / 2:
            raise endpoint.overloaded("more work than this request's timeout allows for")
        self.deadline = min(self.deadline, self.came + timeout)
        traffic.deadlines.add(self)

    def _ran(self, outputs: Result) -> None:
        if isinstance(outputs, Exception):
            self._fail(outputs)
            return
        size = text = 0
        for array in outputs.values():
            size += array.nbytes
            if array.dtype.hasobject:
                text += array.size * _TEXT_PER_STRING
            elif not self.binary:
                text += array.size * _TEXT_PER_VALUE
        try:
            self._check_size(size)
            if size > self.size + TRIFLE_BYTES:
                self._grow(size - self.size)
            self._convert(self.codec.encode, (outputs, self.form), size, text, self._encoded)
        except Exception as error:
            self._fail(error)

    def _grow(self, size: int) -> None:
        """Small requests can make large answers faster than those are encoded, or read."""
        room = self.endpoint.traffic.room
        room.check(size, mine=self.size)
        room.held += size
        self.endpoint.tally.cells[PENDING_BYTES] += size
        self.size += size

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
        if size > (limit := self.endpoint.traffic.settings.max_response):
            raise TooLarge(
                f"the answer takes {size} bytes, over the limit of {limit} that --max-response sets"
            )

    def _convert(
        self,
        method: Callable[..., Any],
        arguments: tuple[Any, ...],
        size: int,
        text: int,
        then: Callable[[Any], None],
    ) -> None:
        """Call the codec at once if that is quick, and through the converter if not."""
        if text <= AT_ONCE_TEXT and size <= ON_LOOP_BYTES:
            try:
                return then(method(*arguments))
            except Laborious:
                pass
        return self._convert_later(partial(method, *arguments), size, text, then)

    def _convert_later(
        self, work: Callable[[], Any], size: int, text: int, then: Callable[[Any], None]
    ) -> None:
        def converted(task: asyncio.Task[Any]) -> None:
            if not task.cancelled():
                self.conversion = None
                try:
                    result = task.result()
                    if self.reply:
                        then(result)
                except Exception as error:
                    self._fail(error)

        self.conversion = asyncio.create_task(self.endpoint.converter.convert(work, size, text))
        self.conversion.add_done_callback(converted)

    def _fail(self, error: Exception) -> None:
        if not self.reply:
            return
        endpoint = self.endpoint
        if isinstance(error, OtherSignature):
            self._move(error.args[0])
            return
        if self.job and self.job.done:
            endpoint.traffic.scheduler.withdraw(endpoint.batcher, self.job)
        if self.conversion:
            self.conversion.cancel()
            self.conversion = None
        endpoint.tally.failed(_outcome(error), monotonic() - self.came)
        self._end(error)

    def _move(self, signature: str) -> None:
        """Start again at the endpoint of another signature of the same version."""
        try:
            other = self.endpoint.signatures.other(signature)
        except KilnError as error:
            self._fail(error)
            return
        self._leave()
        self.endpoint, self.codec = other, other.codec(self.codec.kind)
        self.begin()

    def _end(self, answer: Any) -> None:
        reply, self.reply = self.reply, None
        assert reply
        self._leave()
        reply(answer)

    def _leave(self) -> None:
        traffic, cells = self.endpoint.traffic, self.endpoint.tally.cells
        cells[PENDING] -= 1
        cells[PENDING_BYTES] -= self.size
        traffic.room.held -= self.size
        traffic.deadlines.discard(self)


def _outcome(error: Exception) -> str:
    if isinstance(error, Overloaded | DeadlineExceeded):
        return error.code
    if isinstance(error, Abandoned):
        return "cancelled"
    return "invalid" if isinstance(error, KilnError) and error.status < 500 else "error"


def _ignore(_: object) -> None:
    pass
