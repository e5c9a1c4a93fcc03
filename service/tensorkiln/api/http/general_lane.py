"""Answers the inference requests that the fast lane leaves to FastAPI."""

import asyncio
from collections.abc import Coroutine
from time import monotonic
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from tensorkiln.api.compression import compress, reply_coding
from tensorkiln.api.http.bodies import chunks_of, declared_length, json_length_of
from tensorkiln.api.http.names import VERSION_HEADER
from tensorkiln.api.inference import ArrivingBody, answer, endpoint_for
from tensorkiln.api.services import Services
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH
from tensorkiln.protocols.codec import HttpCodec, ReplyBody
from tensorkiln.protocols.pieces import Pieces
from tensorkiln.serving.converter import ON_LOOP_BYTES
from tensorkiln.serving.endpoint import Endpoint
from tensorkiln.serving.routes import Route


async def respond(route: Route, kind: type[HttpCodec], request: Request) -> Response:
    # Not as a dependency, each of which costs FastAPI more than a small model's run.
    services: Services = request.state.services
    json_length, began = json_length_of(request.headers), monotonic()
    endpoint = await endpoint_for(services, route)
    loading = monotonic() - began
    body = await _read_body(services, endpoint, request)
    # The deadline covers the wait for a model to load, but not the client's own time.
    work = answer(endpoint, kind, (body, json_length), len(body), came=monotonic() - loading)
    return await _response(request, await _unless_client_leaves(request, work), endpoint.number)


async def _read_body(services: Services, endpoint: Endpoint, request: Request) -> bytes:
    limit = services.settings.max_request
    # A body over the limit is told so, and not to try again.
    if (declared := declared_length(request)) <= limit:
        endpoint.admit(declared)
    body = ArrivingBody(endpoint, services.traffic.room)
    try:
        async for chunk in chunks_of(request, limit, "--max-request"):
            body.add(chunk)
        return await asyncio.to_thread(body.joined) if body.size > ON_LOOP_BYTES else body.joined()
    finally:
        body.release()


async def _unless_client_leaves(
    request: Request, work: Coroutine[Any, Any, ReplyBody]
) -> ReplyBody:
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _response(request: Request, reply: ReplyBody, version: int) -> Response:
    content, json_length = reply
    headers = {VERSION_HEADER: str(version)}
    if coding := reply_coding(request.headers.get("accept-encoding", "")):
        content = await asyncio.to_thread(compress, content, coding)
        headers["content-encoding"] = coding
    if json_length is None:
        return Response(content, 200, headers, "application/json")
    headers |= {HEADER_LENGTH: str(json_length), "content-length": str(len(content))}
    if isinstance(content, Pieces):
        return StreamingResponse(content.pieces, 200, headers, "application/octet-stream")
    return Response(content, 200, headers, "application/octet-stream")
