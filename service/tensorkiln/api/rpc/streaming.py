"""`ModelStreamInfer`: requests run side by side and are answered in order. One fails alone."""

import asyncio
from collections.abc import Awaitable, Callable

from tensorkiln.api.failures import presentable
from tensorkiln.api.rpc.calls import GrpcCall
from tensorkiln.errors import KilnError, Overloaded, TooLarge
from tensorkiln.protocols.oip.grpc_wire import streamed, streamed_failure
from tensorkiln.protocols.pieces import Content
from tensorkiln.serving.limits import Room

# Enough for a stream's requests to share a batch.
_AT_ONCE = 64


class InferenceStream:
    def __init__(
        self, call: GrpcCall, room: Room, answer: Callable[[memoryview], Awaitable[Content]]
    ) -> None:
        self._call, self._room, self._answer = call, room, answer
        self._replies: asyncio.Queue[asyncio.Task[Content] | None] = asyncio.Queue(_AT_ONCE)
        self._unsent = 0

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._take_requests(tasks))
                while reply := await self._replies.get():
                    self._hold(-len(await reply))
                    await self._call.send(reply.result())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._hold(-self._unsent)

    async def _take_requests(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            try:
                if (request := await self._call.receive(patient=True)) is None:
                    break
                reply = self._reply_to(request)
            except (Overloaded, TooLarge) as refusal:
                reply = self._refuse(presentable(refusal), memoryview(b""))
            await self._replies.put(tasks.create_task(reply))
        await self._replies.put(None)

    async def _reply_to(self, request: memoryview) -> Content:
        try:
            reply = streamed(await self._answer(request))
        except Exception as error:
            return await self._refuse(presentable(error), request)
        self._hold(len(reply))
        return reply

    async def _refuse(self, error: KilnError, request: memoryview) -> Content:
        reply = streamed_failure(request, error)
        self._hold(len(reply))
        with self._room.holding(len(request)):
            await self._call.pace(error)
        return reply

    def _hold(self, size: int) -> None:
        """Replies count for --max-queue-bytes while they wait for their turn."""
        self._unsent += size
        self._room.held += size
