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
    window = CODINGS.get(coding.removeprefix("x-"))
    if window is None:
        raise InvalidRequest(f"Content-Encoding {coding[:40]!r} is not gzip or deflate")
    stream = zlib.decompressobj(window)
    async for chunk in chunks:
        while chunk:
            if stream.eof:  # A gzip file may have several members.
                stream = zlib.decompressobj(window)
            try:
                yield await asyncio.to_thread(stream.decompress, chunk, _BLOCK)
            except zlib.error as error:
                raise InvalidRequest(f"the body is not in {coding}, as it says: {error}") from None
            chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
    if not stream.eof:
        raise InvalidRequest(f"the body ends in the middle of its {coding} stream")
