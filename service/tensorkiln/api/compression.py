"""gzip and deflate, for request bodies and for the replies of inference."""

import asyncio
import re
import zlib
from collections.abc import AsyncIterator

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.pieces import Content

CODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
"""Each with the window bits by which zlib knows it."""
_OFFER = re.compile(r"([\w*-]+)\s*(?:;\s*q=([01](?:\.\d*)?))?")
_BLOCK = 1 << 20
# zlib copies all that follows the end of a gzip member, so it is given little at a time.
_BITE = 1 << 14


def reply_coding(accept_encoding: str) -> str | None:
    """The coding that the client prefers to all others.

    Most clients list several whatever their user wants, and compressing costs more than a small
    model does. So a tie is answered plain.
    """
    weights = {name: float(q or 1) for name, q in _OFFER.findall(accept_encoding.lower())}
    most = max(weights.values(), default=0)
    best = [name for name, weight in weights.items() if weight == most]
    if not most or (len(best) > 1 and weights.get("identity", 1)):
        return None
    return next((name for name in best if name in CODINGS), None)


def compress(body: Content, coding: str) -> bytes:
    return zlib.compress(bytes(body), zlib.Z_BEST_SPEED, CODINGS[coding])


async def expanded(chunks: AsyncIterator[bytes | memoryview], coding: str) -> AsyncIterator[bytes]:
    """A block at a time, so that the reader can stop at its limit."""
    expander = _Expander(coding)
    async for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            block, rest = await asyncio.to_thread(expander.expand, rest)
            yield block
    if not expander.stream.eof:
        raise InvalidRequest(f"the body ends in the middle of its {coding} stream")


class _Expander:
    def __init__(self, coding: str) -> None:
        if (window := CODINGS.get(coding.removeprefix("x-"))) is None:
            raise InvalidRequest(f"Content-Encoding {coding[:40]!r} is not gzip or deflate")
        self._coding, self._window = coding, window
        self.stream = zlib.decompressobj(window)

    def expand(self, data: memoryview) -> tuple[bytes, memoryview]:
        """Up to a block, and what is left of `data`."""
        block = bytearray()
        while data and len(block) < _BLOCK:
            if self.stream.eof:  # A gzip file may have several members.
                self.stream = zlib.decompressobj(self._window)
            stream, bite = self.stream, data[:_BITE]
            try:
                block += stream.decompress(bite, _BLOCK - len(block))
            except zlib.error as error:
                raise InvalidRequest(
                    f"the body is not in {self._coding}, as it says: {error}"
                ) from None
            left = stream.unused_data if stream.eof else stream.unconsumed_tail
            data = data[len(bite) - len(left) :]
        return bytes(block), data
