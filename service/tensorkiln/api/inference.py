"""The way in for every request that has a task: FastAPI's and gRPC's."""

import asyncio
from time import monotonic

from fastapi import Request
from starlette.requests import ClientDisconnect

from tensorkiln.api.context import Services
from tensorkiln.api.observer import note
from tensorkiln.api.routes.bodies import chunks_of
from tensorkiln.errors import DeadlineExceeded, InvalidRequest
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH
from tensorkiln.protocols.codec import Codec, HttpCodec, ReplyBody
from tensorkiln.serving.converter import ON_LOOP_BYTES
from tensorkiln.serving.endpoint import Answer, Endpoint, Message
from tensorkiln.serving.routes import Route


async def answer(
    services: Services,
    route: Route,
    kind: type[Codec[Message, Answer]],
    message: Message,
    size: int,
) -> Answer:
    """Answer a message of `size` bytes. Cancelling the task gives the request up."""
    came = monotonic()
    return await _ask(await _resolve(services, route, size), kind, message, size, came)


async def answer_http(
    services: Services, route: Route, kind: type[HttpCodec], request: Request
) -> tuple[ReplyBody, int]:
    """Read the body and answer it, unless the client leaves first. Also gives the version."""
    given = request.headers.get(HEADER_LENGTH)
    if given is not None and not (given.isascii() and given.isdigit() and len(given) < 19):
        raise InvalidRequest(f"{HEADER_LENGTH} must be a number of bytes, not {given[:40]!r}")
    came = monotonic()
    endpoint = await _resolve(services, route)
    loading = monotonic() - came
    body = await _body(services, endpoint, request)
    # The deadline covers the wait for a model to load, but not the client's own time.
    came, message = monotonic() - loading, (body, None if given is None else int(given))
    answering = asyncio.create_task(_ask(endpoint, kind, message, len(body), came))
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result(), endpoint.number
    finally:
        answering.cancel()
        leaving.cancel()


async def _resolve(services: Services, route: Route, held: int = 0) -> Endpoint:
    """`held` is the bytes of a request that has arrived already."""
    endpoint, seconds = services.registry.warm(route), services.settings.request_timeout
    if endpoint is None:
        services.traffic.room.check(held)
        # The load goes on without this request, and how it ends is then nobody's concern.
        loading = asyncio.create_task(services.registry.resolve(route))
        loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            with services.traffic.room.holding(held):
                endpoint = await asyncio.wait_for(asyncio.shield(loading), seconds)
        except TimeoutError:
            raise DeadlineExceeded(
                f"model {route[0]!r} was still loading at the deadline of {seconds:g} s"
            ) from None
    note(model=endpoint.name, version=str(endpoint.number))
    return endpoint


async def _body(services: Services, endpoint: Endpoint, request: Request) -> bytes:
    limit, room = services.settings.max_request, services.traffic.room
    if (declared := int(request.headers.get("content-length", 0))) <= limit:
        endpoint.admit(declared)
    chunks, size = [], 0
    try:
        async for chunk in chunks_of(request, limit, "--max-request"):
            endpoint.hold(len(chunk), size)
            size += len(chunk)
            chunks.append(chunk)
        if size > ON_LOOP_BYTES:
            return await asyncio.to_thread(b"".join, chunks)
        return b"".join(chunks)
    finally:
        room.held -= size
        # A refusal's traceback would keep them.
        chunks.clear()


async def _ask(
    endpoint: Endpoint, kind: type[Codec[Message, Answer]], message: Message, size: int, came: float
) -> Answer:
    answers: asyncio.Queue[Answer | Exception] = asyncio.Queue()
    call = endpoint.submit(kind, message, size, answers.put_nowait, came)
    try:
        result = await answers.get()
    finally:
        if call:
            call.abandon()
            note(**call.timings())
    if isinstance(result, Exception):
        raise result
    return result
