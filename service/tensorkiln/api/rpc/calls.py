"""One gRPC call: its messages and its status, on an HTTP/2 stream."""

import asyncio
import math
import re
import struct
from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import lru_cache

from tensorkiln.api.compression import CODINGS, expanded
from tensorkiln.api.observer import REQUEST_ID
from tensorkiln.api.pacing import RefusalPace
from tensorkiln.api.rpc.http2.frames import FRAME_BYTES
from tensorkiln.api.rpc.http2.headers import Headers, header_block
from tensorkiln.api.rpc.http2.stream import WINDOW, Stream
from tensorkiln.api.rpc.status import Status, Unimplemented, error_fields, status_of
from tensorkiln.errors import InvalidRequest, KilnError, TooLarge
from tensorkiln.protocols.pieces import Content, pieces_of
from tensorkiln.serving.limits import Room

_PREFIX = struct.Struct(">BI")
"""Whether a message is compressed, and its length."""
_FIRST = (
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", "identity,deflate,gzip"),
)
_FIRST_BLOCK = header_block(_FIRST)
_NOT_GRPC_BLOCK = header_block([(":status", "415")])
_OK_BLOCK = header_block([("grpc-status", "0")])
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


class Head:
    """What a call's headers say."""

    def __init__(self, headers: Headers) -> None:
        fields = dict(headers)
        self.path = fields[b":path"].decode("latin-1")
        kind = fields.get(b"content-type", b"")
        self.is_grpc = fields[b":method"] == b"POST" and kind.startswith(b"application/grpc")
        self.coding = fields.get(b"grpc-encoding", b"identity").decode("latin-1")
        timeout = _TIMEOUT.fullmatch(fields.get(b"grpc-timeout", b""))
        self.timeout = int(timeout[1]) * _SECONDS[timeout[2]] if timeout else None
        self.headers = [(b"host" if n == b":authority" else n, value) for n, value in headers]
        """As HTTP/1 would have them."""


_head_of = lru_cache(64)(Head)


class GrpcCall:
    def __init__(self, stream: Stream, limit: int, room: Room, refusals: RefusalPace) -> None:
        self.head = _head_of(stream.headers)
        self._stream, self.limit, self._room = stream, limit, room
        self._refusals = refusals
        self._answering = False
        self._to_skip = 0
        """The bytes of a message that was not taken, which a call that goes on passes over."""

    async def receive(self, *, patient: bool = False) -> memoryview | None:
        """The next message, or None after the last. If `patient`, it may take any time to begin."""
        stream = self._stream
        while self._to_skip:
            await self._fill(1, self._to_skip)
            self._to_skip -= len(stream.take(self._to_skip))
        if not (stream.buffer or await stream.more(_PREFIX.size, patient=patient)):
            return None
        if len(stream.buffer) < _PREFIX.size:
            await self._fill(_PREFIX.size, _PREFIX.size)
        compressed, size = _PREFIX.unpack_from(stream.buffer)
        whole = self._to_skip = _PREFIX.size + size
        self._check(size)
        if size > FRAME_BYTES:
            # A tensor lies at the end of its message. If that is aligned, it needs no copy.
            stream.pad(-whole % 8)
            whole = self._to_skip = whole + -whole % 8
        if len(stream.buffer) < whole:
            await self._fill(whole, whole)
        self._to_skip = 0
        message = memoryview(stream.take(whole))[whole - size :]
        return await self._expand(message) if compressed else message

    async def receive_only(self) -> memoryview:
        message, stream = await self.receive(), self._stream
        if message is not None and not (stream.ended or stream.buffer):
            with self._room.holding(len(message)):
                await stream.more(1)
        if message is None or stream.buffer:
            raise InvalidRequest("this call takes exactly one message")
        return message

    async def send(self, message: Content) -> None:
        if not self._answering:
            self._answering = True
            self._stream.write_headers(_FIRST_BLOCK)
        prefix = _PREFIX.pack(False, size := len(message))
        if size < FRAME_BYTES:
            await self._stream.write(prefix + bytes(message))
            return
        with self._room.holding(size):
            for piece in (prefix, *pieces_of(message)):
                await self._stream.write(piece)

    def turn_away(self) -> None:
        """Every gRPC status comes with a 200, which any other client would take for success."""
        self._stream.write_headers(_NOT_GRPC_BLOCK, last=True)

    async def pace(self, error: KilnError) -> None:
        """Wait before a refusal, but not so long that the client takes it for its deadline."""
        if delay := self._refusals.delay(error):
            await asyncio.sleep(min(delay, (self.head.timeout or math.inf) / 2))

    def finish(self, error: KilnError | None, request_id: str | None) -> Status:
        if self._answering and not (error or request_id):
            self._stream.write_headers(_OK_BLOCK, last=True)
            return Status.OK
        status = status_of(error) if error else Status.OK
        fields = [*(() if self._answering else _FIRST), ("grpc-status", f"{status:d}")]
        if request_id:
            fields.append((REQUEST_ID, request_id))
        if error:
            fields += error_fields(error)
        self._stream.write_headers(header_block(fields), last=True)
        return status

    async def _fill(self, least: int, wanted: int) -> None:
        stream = self._stream
        while len(stream.buffer) < least:
            self._room.check(0, mine=len(stream.buffer))
            if not await stream.more(wanted):
                raise InvalidRequest("the call ends in the middle of a message")

    async def _expand(self, compressed: memoryview) -> memoryview:
        if (coding := self.head.coding) not in CODINGS:
            raise Unimplemented(f"the grpc-encoding {coding[:40]!r} is not gzip or deflate")

        async def blocks() -> AsyncIterator[memoryview]:
            for start in range(0, len(compressed), WINDOW):
                yield compressed[start : start + WINDOW]

        message = bytearray()
        with ExitStack() as held:
            held.enter_context(self._room.holding(len(compressed)))
            async for block in expanded(blocks(), coding):
                self._check(len(message) + len(block))
                self._room.check(len(block), mine=len(compressed) + len(message))
                held.enter_context(self._room.holding(len(block)))
                message += block
        return memoryview(message)

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise TooLarge(f"the message is over this call's {self.limit} bytes; see --max-request")
