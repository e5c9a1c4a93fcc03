"""Admits each gRPC call, answers it, and turns a failure into its status."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from time import monotonic

from google.protobuf.json_format import ParseDict

from tensorkiln.api.access import Role
from tensorkiln.api.failures import presentable
from tensorkiln.api.inference import answer, endpoint_for
from tensorkiln.api.observer import Observation
from tensorkiln.api.pacing import RefusalPace
from tensorkiln.api.rpc.calls import GrpcCall
from tensorkiln.api.rpc.http2.stream import Stream
from tensorkiln.api.rpc.methods import METHODS, Method
from tensorkiln.api.rpc.status import Status, Unimplemented
from tensorkiln.api.rpc.streaming import InferenceStream
from tensorkiln.api.services import Services
from tensorkiln.errors import DeadlineExceeded
from tensorkiln.protocols.messages import message, parse
from tensorkiln.protocols.oip.grpc import GrpcCodec
from tensorkiln.protocols.oip.grpc_wire import read_request
from tensorkiln.protocols.oip.request import NO_SHARED_MEMORY
from tensorkiln.protocols.pieces import Content
from tensorkiln.serving.routes import route_of

_PATH = "/inference.GRPCInferenceService/"
_STREAM = f"{_PATH}ModelStreamInfer"
_HEALTH = "/grpc.health.v1.Health/Check"
_SERVING, _NOT_SERVING = b"\x08\x01", b"\x08\x02"
_UNADMITTED_BYTES = 1024


class Service:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._limit = int(services.settings.max_request)
        methods: dict[str, tuple[Role | None, Callable[[GrpcCall], Awaitable[None]]]] = {
            "ModelInfer": ("api", self._infer),
            "ModelStreamInfer": ("api", self._infer_stream),
        }
        for name, (role, method) in METHODS.items():
            methods[name] = role, partial(self._describe, name, method)
        self._methods = {_PATH + name: each for name, each in methods.items()}
        self._methods[_HEALTH] = None, self._check_health

    async def serve(self, refusals: RefusalPace, stream: Stream) -> None:
        call = GrpcCall(stream, self._limit, self._services.traffic.room, refusals)
        if not call.head.is_grpc:
            call.turn_away()
            return
        observed = self._services.observer.wants(call.head.headers) or call.head.path == _STREAM
        observation, status = self._observe(call) if observed else None, Status.CANCELLED
        try:
            with observation or nullcontext():
                await self._run(call)
        except Exception as cause:
            with (observation := observation or self._observe(call)):
                error = presentable(cause)
            await call.pace(error)
            status = call.finish(error, observation.id)
        else:
            status = call.finish(None, observation.id if observation else None)
        finally:
            if observation:
                observation.end(status.name)

    def _observe(self, call: GrpcCall) -> Observation:
        return self._services.observer.begin(call.head.path[1:], call.head.headers, protocol="grpc")

    async def _run(self, call: GrpcCall) -> None:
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

    async def _infer(self, call: GrpcCall) -> None:
        await call.send(await self._answer(await call.receive_only(), call.head.timeout))

    async def _answer(self, data: memoryview, timeout: float | None = None) -> Content:
        request, came = read_request(data, timeout), monotonic()
        route = route_of(request.head.model_name, request.head.model_version or None)
        endpoint = await endpoint_for(self._services, route, len(data))
        reply = await answer(endpoint, GrpcCodec, request, len(data), came)
        # Small requests may have large replies, which the client need not be reading.
        self._services.traffic.room.check(len(reply))
        return reply

    async def _infer_stream(self, call: GrpcCall) -> None:
        await InferenceStream(call, self._services.traffic.room, self._answer).run()

    async def _check_health(self, call: GrpcCall) -> None:
        await call.receive_only()
        await call.send(_NOT_SERVING if self._services.unready() else _SERVING)

    async def _describe(self, name: str, method: Method, call: GrpcCall) -> None:
        request = parse(message(f"inference.{name}Request"), await call.receive_only())
        document = await method(self._services, request)
        response = message(f"inference.{name}Response")()
        await call.send(ParseDict(document, response, True).SerializeToString())


async def _refuse(call: GrpcCall) -> None:
    path = call.head.path
    if "SharedMemory" in path:
        raise Unimplemented(NO_SHARED_MEMORY)
    raise Unimplemented(f"there is no call {path[:200]!r}; the service is {_PATH.strip('/')}")
