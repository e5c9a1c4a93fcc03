"""Gives a request its id, its line in the log and its span, whichever way it came in."""

import logging
import re
import secrets
from collections.abc import Iterable
from time import perf_counter
from typing import Any, Literal, Self, TypeAlias

from opentelemetry import propagate
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkiln.logs import request_fields, without_secrets

log = logging.getLogger("tensorkiln.access")

Headers: TypeAlias = Iterable[tuple[bytes, bytes]]
Protocol: TypeAlias = Literal["http", "grpc"]

REQUEST_ID = "x-request-id"

_REQUEST_ID = REQUEST_ID.encode()
_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_MODEL = re.compile(r".*(/v[12]/models)/[^/:]+")
_REFERENCE = re.compile(r"/(version|label)s/[^/:]+")
_INFERENCE = ("/infer", ":predict", "Infer")
# Probes and scrapes come for ever, and would drown the rest.
_ROUTINE = ("/health/live", "/health/ready", "/metrics", "/ServerLive", "/ServerReady", "/Check")
_LONGEST_PATH = 512

# OpenTelemetry's names for the fields of a line.
_SHARED = {
    "request_id": "tensorkiln.request_id",
    "model": "tensorkiln.model",
    "version": "tensorkiln.version",
    "code": "tensorkiln.error_code",
    "queue_ms": "tensorkiln.queue_ms",
    "compute_ms": "tensorkiln.compute_ms",
}
_ATTRIBUTES: dict[Protocol, dict[str, str]] = {
    "http": _SHARED
    | {"method": "http.request.method", "path": "url.path", "status": "http.response.status_code"},
    "grpc": _SHARED | {"path": "rpc.method", "status": "rpc.response.status_code"},
}
_FROM_THE_URL = ("path", "model")
_GRPC_FAULTS = {"UNKNOWN", "INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED", "DATA_LOSS"}


class Observer:
    def __init__(self, tracer: Tracer | None, *, access_log: bool) -> None:
        self.tracer, self.access_log = tracer, access_log

    def wants(self, headers: Headers) -> bool:
        """Whether a request that succeeds needs a visit. One that fails always gets one."""
        on = self.access_log or self.tracer is not None
        return on or any(name.lower() == _REQUEST_ID for name, _ in headers)

    def begin(self, path: bytes, headers: Headers, method: str = "POST") -> "Visit":
        return Visit(self, "http", method, path.decode("latin-1"), headers)


class Visit:
    """One request. What is logged inside `with visit:` carries its id."""

    def __init__(
        self, observer: Observer, protocol: Protocol, method: str, path: str, headers: Headers
    ) -> None:
        self._protocol, self._path, self._start = protocol, path, perf_counter()
        carrier = {n.decode("latin-1").lower(): v.decode("latin-1").strip() for n, v in headers}
        given = carrier.get(REQUEST_ID, "")
        self.id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8)
        self.fields: dict[str, Any] = {
            "request_id": self.id,
            "method": method,
            "path": path[:_LONGEST_PATH],
            "inference": path.endswith(_INFERENCE),
        }
        # A model may have one of those names.
        routine = path.endswith(_ROUTINE) and "/models/" not in path
        self._logged = observer.access_log and not routine
        self._span = None
        if observer.tracer and not routine:
            parent = propagate.extract(carrier)
            self._span = observer.tracer.start_span(method, parent, SpanKind.SERVER)
            self.fields["trace_id"] = f"{self._span.get_span_context().trace_id:032x}"

    def __enter__(self) -> Self:
        self._token = request_fields.set(self.fields)
        return self

    def __exit__(self, *_: object) -> None:
        request_fields.reset(self._token)

    def end(self, status: int | str, route: str | None = None) -> None:
        """`route` is the pattern that the path matched, which names the span."""
        self.fields["status"] = status
        if self._span and self._span.is_recording():
            span, names = self._span, _ATTRIBUTES[self._protocol]
            attributes = {
                names[name]: without_secrets(value) if name in _FROM_THE_URL else value
                for name, value in self.fields.items()
                if name in names
            }
            if self._protocol == "grpc":
                attributes |= {"rpc.system.name": "grpc"}
                span.update_name(self._path)
            elif route:
                attributes |= {"http.route": route, "url.scheme": "http"}
                span.update_name(f"{self.fields['method']} {route}")
            if status >= 500 if isinstance(status, int) else status in _GRPC_FAULTS:
                attributes["error.type"] = self.fields.get("code", str(status))
                span.set_status(StatusCode.ERROR)
            span.set_attributes(attributes)
            span.end()
        if self._logged:
            self.fields["ms"] = round(1000 * (perf_counter() - self._start), 3)
            with self:
                log.info("request")

    def answered(self, status: int, model: str, version: int) -> bytes:
        """End a visit to the fast lane, and return the header line that names it."""
        self.fields.update(model=model, version=str(version))
        route = _MODEL.sub(r"\1/{name}", self._path) if self._span else ""
        self.end(status, _REFERENCE.sub(r"/\1s/{\1}", route))
        return b"%s: %s\r\n" % (_REQUEST_ID, self.id.encode())


def note(**fields: object) -> None:
    """Add to what the line and the span say of the request in hand, if there is one."""
    if isinstance(current := request_fields.get(), dict):
        current.update(fields)


class Visited:
    """Makes a visit of every request to an ASGI app."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        observer: Observer = scope["state"]["services"].observer
        visit = observer.begin(scope["raw_path"], scope["headers"], scope["method"])
        status = 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (_REQUEST_ID, visit.id.encode())]
            await send(message)

        # Never reset: the task is this request's own, and uvicorn logs in it after we return.
        request_fields.set(visit.fields)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if model := scope.get("path_params", {}).get("name"):
                visit.fields.setdefault("model", model[:_LONGEST_PATH])
            visit.end(status, getattr(scope.get("route"), "path_format", None))
