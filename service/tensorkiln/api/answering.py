"""The way in for every request that has a task: FastAPI's and gRPC's."""

import asyncio

from fastapi import Request
from starlette.requests import ClientDisconnect

from tensorkiln.api.bodies import chunks_of
from tensorkiln.api.context import Services
from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.codec import Body, Codec
from tensorkiln.protocols.oip import HEADER_LENGTH
from tensorkiln.serving.endpoint import Answer, Message
from tensorkiln.serving.registry import Route


async def answer(
    services: Services,
    route: Route,
    kind: type[Codec[Message, Answer]],
    message: Message,
    size: int,
) -> Answer:
    """Answer a message of `size` bytes. Cancelling the task gives the request up."""
    endpoint = await services.registry.resolve(route)
    return await endpoint.infer(kind, message, size)


async def answer_http(
    services: Services, route: Route, kind: type[Codec[Body, Body]], request: Request
) -> Body:
    """Read the body and answer it, unless the client leaves first."""
    given = request.headers.get(HEADER_LENGTH)
    if given is not None and not (given.isascii() and given.isdigit() and len(given) < 19):
        raise InvalidRequest(f"{HEADER_LENGTH} must be a number of bytes, not {given[:40]!r}")
    chunks = chunks_of(request, services.settings.max_request, "--max-request")
    body = b"".join([chunk async for chunk in chunks])
    message = body, None if given is None else int(given)
    answering = asyncio.create_task(answer(services, route, kind, message, len(body)))
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()
