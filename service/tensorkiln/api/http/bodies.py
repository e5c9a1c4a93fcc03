"""Reads request bodies, up to a limit."""

from collections.abc import AsyncIterator

from fastapi import Request
from starlette.datastructures import Headers

from tensorkiln.api.compression import expanded
from tensorkiln.errors import InvalidRequest, TooLarge
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH


def declared_length(request: Request) -> int:
    return int(request.headers.get("content-length", 0))


def json_length_of(headers: Headers) -> int | None:
    """Where the body's JSON ends, if binary tensors follow it."""
    if (given := headers.get(HEADER_LENGTH)) is None:
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 19):
        raise InvalidRequest(f"{HEADER_LENGTH} must be a number of bytes, not {given[:40]!r}")
    return int(given)


async def chunks_of(request: Request, limit: int, flag: str) -> AsyncIterator[bytes]:
    """The body, decompressed. The limit holds for what is sent and for what that expands to."""
    refusal = f"the body is over the limit of {limit} bytes, which {flag} sets"
    if declared_length(request) > limit:
        raise TooLarge(refusal)
    chunks = _up_to(limit, request.stream(), refusal)
    if (coding := request.headers.get("content-encoding", "").lower()) not in ("", "identity"):
        chunks = _up_to(limit, expanded(chunks, coding), f"decompressed, {refusal}")
    async for chunk in chunks:
        yield chunk


async def body_of(request: Request, limit: int, flag: str) -> bytes:
    return b"".join([chunk async for chunk in chunks_of(request, limit, flag)])


async def _up_to(limit: int, chunks: AsyncIterator[bytes], refusal: str) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        limit -= len(chunk)
        if limit < 0:
            raise TooLarge(refusal)
        yield chunk
