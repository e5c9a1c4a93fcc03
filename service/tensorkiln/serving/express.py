"""Answers the small JSON requests of one tick as a whole: one parse, one run and one write.

It takes only what would run merged on the event loop anyway, so nothing in it waits, and no limit
on queues or time applies. Whatever is unusual or fails is sent down the ordinary path, which
alone refuses requests.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TypeAlias

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Body, Codec, OtherSignature
from tensorkiln.protocols.stencils import Misfit, ReplyStencil, RequestStencil
from tensorkiln.serving.batcher import Batcher, Lane
from tensorkiln.serving.converter import AT_ONCE_TEXT
from tensorkiln.serving.counters import Tally
from tensorkiln.serving.scheduler import Scheduler

Reply: TypeAlias = Callable[[Body | Exception], None]
Submit: TypeAlias = Callable[[Body, int, Reply], object]

_MOST_LOADS = 4
# When the loop is this far behind, the scheduler is to share out its time.
_PATIENCE_SECONDS = 0.025
# Cutting stencils costs as much as a hundred requests, so it is tried ever more rarely.
_FIRST_TRY, _RAREST_TRY = 8, 1 << 14


class Load:
    """The waiting requests that seem to fit one pair of stencils."""

    def __init__(self, reader: RequestStencil, writer: ReplyStencil, lane: Lane, rows: int) -> None:
        self.reader, self.writer, self.lane, self.rows = reader, writer, lane, rows
        self.prefix, self.suffix = reader.prefix, reader.suffix
        self.bodies: list[bytes] = []
        self.replies: list[Reply] = []


class Express:
    def __init__(
        self, codec: Codec[Body, Body], batcher: Batcher, scheduler: Scheduler, tally: Tally
    ) -> None:
        self.loads: list[Load] = []
        self._codec, self._batcher, self._scheduler, self._tally = codec, batcher, scheduler, tally
        self._call_soon = asyncio.get_running_loop().call_soon
        self._misses, self._next_try = 0, _FIRST_TRY

    def consider(self, body: bytes, most_bytes: int) -> None:
        """Now and then, cut stencils from a request that fitted none."""
        self._misses += 1
        if self._misses == self._next_try:
            self._next_try += min(self._next_try, _RAREST_TRY)
            with suppress(Misfit, KilnError, OtherSignature):
                self.loads = [self._cut(body, most_bytes), *self.loads][:_MOST_LOADS]

    def leave_soon(self, load: Load, submit: Submit) -> None:
        self._call_soon(self._leave, load, submit, monotonic())

    def _cut(self, body: bytes, most_bytes: int) -> Load:
        batcher, request = self._batcher, self._codec.decode((body, None))
        lane, rows = batcher.place(request.inputs)
        cheap = lane.merges and rows <= lane.cheap_rows and batcher.engine.loaded
        # A stencil checks a number against its type, and against nothing else.
        if not cheap or request.timeout or any(spec.natural for spec in batcher.signature.inputs):
            raise Misfit
        reader = RequestStencil(self._codec, body, request)
        outputs = self._scheduler.run_now(batcher, lane, request.inputs, rows)
        # No number takes more than 24 characters and a comma.
        text = 25 * sum(array.size for array in outputs.values())
        if text > 2 * AT_ONCE_TEXT:
            raise Misfit
        writer = ReplyStencil(self._codec, outputs, request.form)
        if writer.length + text > most_bytes:
            raise Misfit
        return Load(reader, writer, lane, rows)

    def _leave(self, load: Load, submit: Submit, came: float) -> None:
        bodies, replies = load.bodies, load.replies
        load.bodies, load.replies = [], []
        count = load.lane.cheap_rows // load.rows
        for start in range(0, len(bodies), count):
            part = slice(start, start + count)
            try:
                answers = self._answer(load, bodies[part], came)
            except Exception:
                for body, reply in zip(bodies[part], replies[part], strict=True):
                    submit((body, None), len(body), reply)
            else:
                for reply, answer in zip(replies[part], answers, strict=True):
                    reply(answer)

    def _answer(self, load: Load, bodies: list[bytes], came: float) -> list[Body]:
        began = monotonic()
        if not self._batcher.engine.loaded or began > came + _PATIENCE_SECONDS:
            raise Misfit
        count, rows = len(bodies), len(bodies) * load.rows
        inputs = load.reader.read(bodies)
        ran = monotonic()
        outputs = self._scheduler.run_now(self._batcher, load.lane, inputs, rows)
        ended = monotonic()
        answers = load.writer.write(outputs, count)
        # All count as having come with the first, and as queued for the time not spent on parsing.
        self._tally.served(count, rows, came, came + ran - began, ran, ended, monotonic())
        self._tally.batch(rows)
        return answers
