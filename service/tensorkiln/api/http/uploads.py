"""Streams the body of an upload, plain or multipart, into the store."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import get_args

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from tensorkiln.api.http.bodies import chunks_of
from tensorkiln.documents import PartRole
from tensorkiln.errors import InvalidRequest
from tensorkiln.store.intake import Intake

_BLOCK = 1 << 20
_ROLES: dict[bytes, PartRole] = {role.encode(): role for role in get_args(PartRole)}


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
