"""Reads request bodies, up to a limit."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import get_args

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from tensorkiln.api.compression import expanded
from tensorkiln.documents import PartRole
from tensorkiln.errors import InvalidRequest, TooLarge
from tensorkiln.store.intake import Intake

_BLOCK = 1 << 20
_ROLES: dict[bytes, PartRole] = {role.encode(): role for role in get_args(PartRole)}


async def chunks_of(request: Request, limit: int, flag: str) -> AsyncIterator[bytes]:
    """The body, decompressed. The limit holds for what is sent and for what that expands to."""
    refusal = f"the body is over the limit of {limit} bytes, which {flag} sets"
    if int(request.headers.get("content-length", 0)) > limit:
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


async def receive_upload(request: Request, limit: int, intake: Intake) -> None:
    kind, parameters = parse_options_header(request.headers.get("content-type"))
    chunks = chunks_of(request, limit, "--max-upload")
    if kind.lower() != b"multipart/form-data" or b"boundary" not in parameters:
        intake.begin("model", "model")
        await _pump(chunks, intake.write)
        return
    try:
        form = _Form(parameters[b"boundary"], intake)
        await _pump(chunks, form.parser.write)
    except FormParserError as error:
        raise InvalidRequest(f"the multipart body is malformed: {error}") from None
    if not form.complete:
        raise InvalidRequest("the multipart body ends before its closing boundary")


async def _pump(chunks: AsyncIterator[bytes], write: Callable[[bytes], object]) -> None:
    """Hash and write on a thread, where a slow disk holds up no other request."""
    block: list[bytes] = []
    size = 0
    async for chunk in chunks:
        block.append(chunk)
        size += len(chunk)
        if size >= _BLOCK:
            await asyncio.to_thread(write, b"".join(block))
            block, size = [], 0
    await asyncio.to_thread(write, b"".join(block))


class _Form:
    """Streams each part to the intake. Starlette's parser would spool a second copy first."""

    def __init__(self, boundary: bytes, intake: Intake) -> None:
        self._intake = intake
        self._headers = bytearray()
        self.complete = False
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._headers.clear,
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": lambda data, start, end: intake.write(memoryview(data)[start:end]),
                "on_end": self._on_end,
            },
        )

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _on_headers_finished(self) -> None:
        wanted = b"content-disposition"
        lines = (line for line in self._headers.split(b"\n") if line.lower().startswith(wanted))
        _, fields = parse_options_header(bytes(next(lines, b"")[len(wanted) :]))
        name = fields.get(b"name", b"")
        if name not in _ROLES:
            raise InvalidRequest(
                f"the part {name[:100].decode(errors='replace')!r} is not taken: parts are named "
                "'model', 'samples' or 'checkpoint', and options go in the query string"
            )
        self._intake.begin(_ROLES[name], fields.get(b"filename", name).decode(errors="replace"))

    def _on_end(self) -> None:
        self.complete = True
