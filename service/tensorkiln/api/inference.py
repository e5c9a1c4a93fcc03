"""The steps of inference that the two HTTP lanes and gRPC share."""

import asyncio

from tensorkiln.api.observer import note
from tensorkiln.api.services import Services
from tensorkiln.errors import DeadlineExceeded
from tensorkiln.protocols.codec import Codec
from tensorkiln.serving.endpoint import Answer, Endpoint, Message
from tensorkiln.serving.limits import Room
from tensorkiln.serving.routes import Route


class ArrivingBody:
    """The pieces of a body so far. They count for --max-queue-bytes until they are released."""

    def __init__(self, endpoint: Endpoint, room: Room) -> None:
        self.endpoint, self._room = endpoint, room
        self._pieces: list[bytes] = []
        self.size = 0

    def add(self, piece: bytes) -> None:
        """Raises if there is no room for it."""
        self.endpoint.hold(len(piece), self.size)
        self._pieces.append(piece)
        self.size += len(piece)

    def joined(self) -> bytes:
        return b"".join(self._pieces)

    def release(self) -> None:
        self._room.held -= self.size
        self._pieces, self.size = [], 0


async def endpoint_for(services: Services, route: Route, held: int = 0) -> Endpoint:
    """Loads the model if need be. `held` is the bytes of a request that has arrived already."""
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


async def answer(
    endpoint: Endpoint, kind: type[Codec[Message, Answer]], message: Message, size: int, came: float
) -> Answer:
    """`Endpoint.submit` for a request that has a task. Cancelling that gives the request up."""
    outcome: asyncio.Future[Answer | Exception] = asyncio.Future()

    def settle(result: Answer | Exception) -> None:
        if not outcome.cancelled():
            outcome.set_result(result)

    call = endpoint.submit(kind, message, size, settle, came)
    try:
        result = await outcome
    finally:
        if call:
            call.abandon()
            note(**call.timings())
    if isinstance(result, Exception):
        raise result
    return result
