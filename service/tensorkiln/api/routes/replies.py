"""What the inference routes of every HTTP protocol share."""

import asyncio
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from tensorkiln.api.compression import compress, reply_coding
from tensorkiln.api.context import Services
from tensorkiln.api.inference import answer_http
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH
from tensorkiln.protocols.codec import HttpCodec
from tensorkiln.protocols.pieces import Pieces
from tensorkiln.serving.routes import Route

VERSION = "tensorkiln-version"
"""The header that names the version which answered. Not every body has a place for it."""


async def reply(
    services: Services, route: Route, kind: type[HttpCodec], request: Request
) -> Response:
    (content, json_length), version = await answer_http(services, route, kind, request)
    headers = {VERSION: str(version)}
    if coding := reply_coding(request.headers.get("accept-encoding", "")):
        content = await asyncio.to_thread(compress, content, coding)
        headers["content-encoding"] = coding
    if json_length is None:
        return Response(content, 200, headers, "application/json")
    headers[HEADER_LENGTH] = str(json_length)
    headers["content-length"] = str(len(content))
    if isinstance(content, Pieces):
        return StreamingResponse(content.pieces, 200, headers, "application/octet-stream")
    return Response(content, 200, headers, "application/octet-stream")


def takes_json(example: object) -> dict[str, Any]:
    """For `openapi_extra`. Examples are for `fahrenheit`, one of the models in `models/`."""
    content = {"schema": {"type": "object"}, "example": example}
    return {"requestBody": {"content": {"application/json": content}}}
