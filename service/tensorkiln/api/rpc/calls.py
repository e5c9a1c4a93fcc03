"""One gRPC call: its messages and its status, on an HTTP/2 stream."""

import re
import struct
from collections.abc import AsyncIterator
from enum import IntEnum
from functools import lru_cache
from urllib.parse import quote

import numpy as np

from tensorkiln.api.compression import expanded
from tensorkiln.api.rpc.frames import FRAME_BYTES, Headers, header_block
from tensorkiln.api.rpc.stream import WINDOW, Stream
from tensorkiln.errors import InvalidRequest, KilnError, TooLarge
from tensorkiln.serving.limits import Room


class Status(IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class Unimplemented(InvalidRequest):
    status = 501


_STATUSES = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
    404: Status.NOT_FOUND,
    408: Status.DEADLINE_EXCEEDED,
    409: Status.FAILED_PRECONDITION,
    413: Status.RESOURCE_EXHAUSTED,
    422: Status.INVALID_ARGUMENT,
    501: Status.UNIMPLEMENTED,
    503: Status.UNAVAILABLE,
    504: Status.DEADLINE_EXCEEDED,
    507: Status.RESOURCE_EXHAUSTED,
}
_PREFIX = struct.Struct(">BI")
"""Whether a message is compressed, and its length."""
_FIRST_BYTES = FRAME_BYTES - _PREFIX.size
_FIRST = (
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", "identity,deflate,gzip"),
)
_FIRST_BLOCK = header_block(_FIRST)
_OK_BLOCK = header_block([("grpc-status", "0")])
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
# Clients refuse trailers of over 8 KiB, and escaping can triple a message.
_MESSAGE_BYTES = 2000
_UNESCAPED = "".join(map(chr, range(32, 127))).replace("%", "")


class Head:
    """What a call's headers say."""

    def __init__(self, headers: Headers) -> None:
        fields = dict(headers)
        self.path = fields.get(b":path", b"").decode("latin-1")
        self.coding = fields.get(b"grpc-encoding", b"identity").decode("latin-1")
        timeout = _TIMEOUT.fullmatch(fields.get(b"grpc-timeout", b""))
        self.timeout = int(timeout[1]) * _SECONDS[timeout[2]] if timeout else None
        self.headers = [(b"host" if n == b":authority" else n, value) for n, value in headers]
        """As HTTP/1 would have them."""


head_of = lru_cache(64)(Head)


class Call:
    def __init__(self, stream: Stream, limit: int, room: Room) -> None:
        self.head = head_of(stream.headers)
        self._stream, self.limit, self._room = stream, limit, room
        self._answering = False

    async def receive(self, *, patient: bool = False) -> memoryview | None:
        """The next message, or None after the last. If `patient`, it may take any time to begin."""
        stream = self._stream
        if not (prefix := b"".join(await stream.read(_PREFIX.size, patient=patient))):
            return None
        if len(prefix) < _PREFIX.size:
            prefix += await self._gather(_PREFIX.size - len(prefix))
        compressed, size = _PREFIX.unpack(prefix)
        self._check(size)
        if stream.chunks and len(stream.chunks[0]) == size:
            message = stream.chunks.popleft()
        else:
            message = await self._gather(size)
        return await self._expand(message) if compressed else message

    async def receive_only(self) -> memoryview:
        message = await self.receive()
        if message is None or await self._stream.read(1):
            raise InvalidRequest("this call takes exactly one message")
        return message

    async def send(self, message: bytes) -> None:
        if not self._answering:
            self._answering = True
            self._stream.write_headers(_FIRST_BLOCK)
        self._room.held += len(message)
        try:
            # The prefix shares the first frame, and the rest is not copied for its sake.
            await self._stream.write(_PREFIX.pack(False, len(message)) + message[:_FIRST_BYTES])
            if len(message) > _FIRST_BYTES:
                await self._stream.write(memoryview(message)[_FIRST_BYTES:])
        finally:
            self._room.held -= len(message)

    def finish(self, error: KilnError | None, *more: tuple[str, str]) -> Status:
        if self._answering and not (error or more):
            self._stream.write_headers(_OK_BLOCK, last=True)
            return Status.OK
        status = _STATUSES.get(error.status, Status.INTERNAL) if error else Status.OK
        fields = [*(() if self._answering else _FIRST), ("grpc-status", f"{status:d}"), *more]
        if error:
            text = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
            fields += [("grpc-message", quote(text, _UNESCAPED)), ("tensorkiln-code", error.code)]
        self._stream.write_headers(header_block(fields), last=True)
        return status

    async def _gather(self, size: int) -> memoryview:
        # Its pages take no memory until they are written. It is the end that is aligned, because
        # that is where a tensor lies, which then needs no further copy.
        message, held = np.empty(size + -size % 8, np.uint8)[-size % 8 :].data, 0
        try:
            while held < size:
                if not (pieces := await self._stream.read(size - held)):
                    raise InvalidRequest("the call ends in the middle of a message")
                start, held = held, self._hold(held, sum(map(len, pieces)))
                for piece in pieces:
                    message[start : start + len(piece)] = piece
                    start += len(piece)
        finally:
            self._room.held -= held
        return message

    async def _expand(self, compressed: memoryview) -> memoryview:
        async def blocks() -> AsyncIterator[memoryview]:
            for start in range(0, len(compressed), WINDOW):
                yield compressed[start : start + WINDOW]

        message, held = bytearray(), 0
        try:
            async for block in expanded(blocks(), self.head.coding):
                self._check(held + len(block))
                held = self._hold(held, len(block))
                message += block
        finally:
            self._room.held -= held
        return memoryview(message)

    def _hold(self, held: int, more: int) -> int:
        self._room.check(more, mine=held)
        self._room.held += more
        return held + more

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise TooLarge(f"the message is over this call's {self.limit} bytes; see --max-request")
