"""Answers the small requests of one tick as a whole: one parse, one run and one write.

It takes only what would run merged on the event loop anyway, so nothing in it waits, and no limit
on queues or time applies. Whatever is unusual or fails is sent down the ordinary path, which
alone refuses requests.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TypeAlias

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Body, HttpCodec, OtherSignature, ReplyBody
from tensorkiln.protocols.stencils import BinaryStencil, JsonStencil, Misfit, ReplyStencil
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.bound_codec import BoundCodec
from tensorkiln.serving.converter import AT_ONCE_TEXT
from tensorkiln.serving.counters import Tally
from tensorkiln.serving.groups import ShapeGroup

Reply: TypeAlias = Callable[[ReplyBody | Exception], None]
Submit: TypeAlias = Callable[[type[HttpCodec], Body, int, Reply], object]

_MOST_LOADS = 4
# When the loop is this far behind, the scheduler is to share out its time.
_PATIENCE_SECONDS = 0.025
# Cutting stencils costs as much as a hundred requests, so it is tried ever more rarely.
_FIRST_TRY, _RAREST_TRY = 8, 1 << 14


@dataclass(slots=True)
class _Load:
    """The waiting requests that seem to fit one pair of stencils."""

    json_length: int | None
    prefix: bytes
    suffix: bytes
    reader: JsonStencil | BinaryStencil
    writer: ReplyStencil
    group: ShapeGroup
    rows: int
    commas: int | None
    picky: bool = False
    """Something did not fit, so it pays to count each request's commas: shapes may differ."""
    bodies: list[bytes] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)


class Express:
    """One endpoint's, for one protocol."""

    def __init__(
        self, codec: BoundCodec, batcher: Batcher, tally: Tally, most_reply_bytes: int
    ) -> None:
        self._codec, self._batcher, self._tally = codec, batcher, tally
        self._most_reply_bytes = most_reply_bytes
        self._loads: list[_Load] = []
        self._call_soon = asyncio.get_running_loop().call_soon
        self._misses, self._next_try = 0, _FIRST_TRY

    def offer(self, body: bytes, json_length: int | None, reply: Reply, submit: Submit) -> bool:
        """Take the request if it seems to fit. Should it not after all, it goes to `submit`."""
        for load in self._loads:
            if (
                json_length == load.json_length
                and body.startswith(load.prefix)
                and body.endswith(load.suffix)
                and (not load.picky or body.count(b",") == load.commas)
            ):
                if not load.bodies:
                    self._call_soon(self._leave, load, submit, monotonic())
                load.bodies.append(body)
                load.replies.append(reply)
                return True
        self._misses += 1
        if self._misses == self._next_try:
            self._next_try += min(self._next_try, _RAREST_TRY)
            with suppress(Misfit, KilnError, OtherSignature):
                self._loads = [self._cut((body, json_length)), *self._loads][:_MOST_LOADS]
        return False

    def _cut(self, message: Body) -> _Load:
        batcher, request = self._batcher, self._codec.decode(message)
        group, rows = batcher.groups.place(request.inputs)
        cheap = group.merges and rows <= group.inline_rows and batcher.engine.loaded
        # A stencil checks a number against its type, and against nothing else.
        natural = any(spec.natural for spec in batcher.engine.signature.inputs)
        if not cheap or request.timeout or natural:
            raise Misfit
        body, json_length = message
        reader = (
            JsonStencil(self._codec, body, request)
            if json_length is None
            else BinaryStencil(self._codec, message, request)
        )
        outputs = batcher.run_inline(group, request.inputs, rows)
        # No number takes more than 24 characters and a comma.
        text = 25 * sum(array.size for array in outputs.values())
        if text > 2 * AT_ONCE_TEXT:
            raise Misfit
        writer = ReplyStencil(self._codec, outputs, request.form, reader.tag)
        if writer.length + text + AT_ONCE_TEXT > self._most_reply_bytes:
            raise Misfit
        commas = body.count(b",") if json_length is None else None
        return _Load(json_length, reader.prefix, reader.suffix, reader, writer, group, rows, commas)

    def _leave(self, load: _Load, submit: Submit, came: float) -> None:
        bodies, replies = load.bodies, load.replies
        load.bodies, load.replies = [], []
        count = load.group.inline_rows // load.rows
        for start in range(0, len(bodies), count):
            part = slice(start, start + count)
            try:
                answers = self._answer(load, bodies[part], came)
            except Exception:
                load.picky = load.commas is not None
                for body, reply in zip(bodies[part], replies[part], strict=True):
                    submit(self._codec.kind, (body, load.json_length), len(body), reply)
            else:
                for reply, answer in zip(replies[part], answers, strict=True):
                    reply(answer)

    def _answer(self, load: _Load, bodies: list[bytes], came: float) -> list[Body]:
        began = monotonic()
        if not self._batcher.engine.loaded or began > came + _PATIENCE_SECONDS:
            raise Misfit
        count, rows = len(bodies), len(bodies) * load.rows
        inputs, tags = load.reader.read(bodies)
        ran = monotonic()
        outputs = self._batcher.run_inline(load.group, inputs, rows)
        ended = monotonic()
        answers = load.writer.write(outputs, count, tags)
        # All count as having come with the first, and as queued for the time not spent on parsing.
        self._tally.served(count, rows, came, came + ran - began, ran, ended, monotonic())
        self._tally.batch(rows)
        return answers
