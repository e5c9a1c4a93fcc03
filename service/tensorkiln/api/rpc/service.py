"""Admits each gRPC call, answers it, and turns a failure into its status."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from time import monotonic

from google.protobuf.json_format import ParseDict

from tensorkiln.api.access import Role
from tensorkiln.api.context import Services
from tensorkiln.api.failures import presentable
from tensorkiln.api.inference import answer
from tensorkiln.api.observer import REQUEST_ID, Visit
from tensorkiln.api.rpc.calls import Call, Status, Unimplemented
from tensorkiln.api.rpc.http2.connection import Connection
from tensorkiln.api.rpc.http2.stream import Stream
from tensorkiln.api.rpc.methods import METHODS, Method
from tensorkiln.errors import DeadlineExceeded, KilnError, Overloaded, TooLarge
from tensorkiln.protocols.messages import message, parse
from tensorkiln.protocols.oip.grpc import GrpcCodec
from tensorkiln.protocols.oip.grpc_wire import read_request, streamed, streamed_failure
from tensorkiln.protocols.oip.request import NO_SHARED_MEMORY
from tensorkiln.protocols.pieces import Content
from tensorkiln.serving.routes import route_of

_PATH = "/inference.GRPCInferenceService/"
_STREAM = f"{_PATH}ModelStreamInfer"
_HEALTH = "/grpc.health.v1.Health/Check"
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_UNADMITTED_BYTES = 1024
# Enough for a stream's requests to share a batch.
_STREAMED_AT_ONCE = 64


@asynccontextmanager
async def serving_grpc(
    services: Services, listener: socket.socket | None, drain_seconds: float
) -> AsyncIterator[Callable[[], None]]:
    """Gives the function that stops taking calls. Those that have begun get time to finish."""
    if listener is None:
        yield lambda: None
        return
    connections: set[Connection] = set()
    patience, room = services.settings.client_timeout, services.traffic.room
    accept = partial(Connection, Service(services).serve, patience, room, connections)
    # A stream may be silent for ever, so it is left to TCP to notice that its client is gone.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    server = await asyncio.get_running_loop().create_server(accept, sock=listener, backlog=2048)
    deadline = 0.0

    def leave() -> None:
        nonlocal deadline
        deadline = monotonic() + drain_seconds
        server.close()
        for connection in connections:
            connection.leave()

    yield leave
    if connections:
        await asyncio.wait([each.closed for each in connections], timeout=deadline - monotonic())


class Service:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._limit = int(services.settings.max_request)
        methods: dict[str, tuple[Role | None, Callable[[Call], Awaitable[None]]]] = {
            "ModelInfer": ("api", self._infer),
            "ModelStreamInfer": ("api", self._infer_stream),
        }
        for name, (role, method) in METHODS.items():
            methods[name] = role, partial(self._describe, name, method)
        self._methods = {_PATH + name: each for name, each in methods.items()}
        self._methods[_HEALTH] = None, self._check_health

    async def serve(self, stream: Stream) -> None:
        call, status = Call(stream, self._limit, self._services.traffic.room), Status.CANCELLED
        if not call.head.is_grpc:
            call.turn_away()
            return
        observed = self._services.observer.wants(call.head.headers) or call.head.path == _STREAM
        visit, error = self._visit(call) if observed else None, None
        try:
            try:
                with visit or nullcontext():
                    await self._run(call)
            except Exception as cause:
                with (visit := visit or self._visit(call)):
                    error = presentable(cause)
                visit.fields["code"] = error.code
            status = call.finish(error, (REQUEST_ID, visit.id)) if visit else call.finish(error)
        finally:
            if visit:
                visit.end(status.name)

    def _visit(self, call: Call) -> Visit:
        return Visit(self._services.observer, "grpc", "POST", call.head.path[1:], call.head.headers)

    async def _run(self, call: Call) -> None:
        head = call.head
        role, method = self._methods.get(head.path) or ("api", _refuse)
        if role:
            self._services.gate.admit(head.headers, role)
        else:
            call.limit = min(call.limit, _UNADMITTED_BYTES)
        if head.timeout is None:
            await method(call)
            return
        try:
            async with asyncio.timeout(head.timeout):
                await method(call)
        except TimeoutError:
            raise DeadlineExceeded("there was no answer within the call's deadline") from None

    async def _infer(self, call: Call) -> None:
        await call.send(await self._answer(await call.receive_only(), call.head.timeout))

    async def _answer(self, data: memoryview, timeout: float | None = None) -> Content:
        request = read_request(data, timeout)
        route = route_of(request.head.model_name, request.head.model_version or None)
        reply = await answer(self._services, route, GrpcCodec, request, len(data))
        # Small requests may have large replies, which the client need not be reading.
        self._services.traffic.room.check(len(reply))
        return reply

    async def _infer_stream(self, call: Call) -> None:
        """Requests run side by side and are answered in order. One that fails does so alone."""
        pending: asyncio.Queue[asyncio.Task[Content] | None] = asyncio.Queue(_STREAMED_AT_ONCE)
        room, unsent = self._services.traffic.room, 0

        def hold(size: int) -> None:
            nonlocal unsent
            unsent += size
            room.held += size

        async def answer_one(data: memoryview | KilnError) -> Content:
            try:
                if isinstance(data, KilnError):
                    raise data
                reply = streamed(await self._answer(data))
            except Exception as error:
                request = data if isinstance(data, memoryview) else memoryview(b"")
                reply = streamed_failure(request, presentable(error))
            hold(len(reply))
            return reply

        async def take_in() -> None:
            while (data := await _next_of(call)) is not None:
                await pending.put(tasks.create_task(answer_one(data)))
            await pending.put(None)

        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(take_in())
                while task := await pending.get():
                    hold(-len(await task))
                    await call.send(task.result())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            hold(-unsent)

    async def _check_health(self, call: Call) -> None:
        await call.receive_only()
        await call.send(_NOT_SERVING if self._services.unready() else _SERVING)

    async def _describe(self, name: str, method: Method, call: Call) -> None:
        request = parse(message(f"inference.{name}Request"), await call.receive_only())
        document = await method(self._services, request)
        response = message(f"inference.{name}Response")()
        await call.send(ParseDict(document, response, True).SerializeToString())


async def _next_of(call: Call) -> memoryview | KilnError | None:
    """A stream's next message, or why that one is refused."""
    try:
        return await call.receive(patient=True)
    except (Overloaded, TooLarge) as refusal:
        return refusal.with_traceback(None)


async def _refuse(call: Call) -> None:
    path = call.head.path
    if "SharedMemory" in path:
        raise Unimplemented(NO_SHARED_MEMORY)
    raise Unimplemented(f"there is no call {path[:200]!r}; the service is {_PATH.strip('/')}")
