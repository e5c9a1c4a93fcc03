"""Gives a request its id, its line in the log and its span, whichever way it came in."""

import logging
import re
import secrets
from collections.abc import Iterable
from time import perf_counter
from typing import Any, Self, TypeAlias

from opentelemetry import propagate
from opentelemetry.trace import SpanKind, Tracer

from tensorkiln.api.traces import Protocol, end_span
from tensorkiln.logs import request_fields

log = logging.getLogger("tensorkiln.access")

Headers: TypeAlias = Iterable[tuple[bytes, bytes]]

REQUEST_ID = "x-request-id"

_REQUEST_ID = REQUEST_ID.encode()
_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_INFERENCE = ("/infer", ":predict", "Infer")
# Probes and scrapes come for ever, and would drown the rest.
_ROUTINE = ("/health/live", "/health/ready", "/metrics", "/ServerLive", "/ServerReady", "/Check")
LONGEST_PATH = 512


class Observer:
    def __init__(self, tracer: Tracer | None, *, access_log: bool) -> None:
        self.tracer, self.access_log = tracer, access_log
        self.wants_all = access_log or tracer is not None

    def wants(self, headers: Headers) -> bool:
        """Whether a request that succeeds is to be observed. One that fails always is.

        Header names must be in lower case.
        """
        return self.wants_all or _REQUEST_ID in dict(headers)

    def begin(
        self, path: str, headers: Headers, method: str = "POST", protocol: Protocol = "http"
    ) -> "Observation":
        return Observation(self, protocol, method, path, headers)


class Observation:
    """One request. What is logged inside `with observation:` carries its id."""

    def __init__(
        self, observer: Observer, protocol: Protocol, method: str, path: str, headers: Headers
    ) -> None:
        self._protocol, self._start = protocol, perf_counter()
        carrier = {n.decode("latin-1").lower(): v.decode("latin-1").strip() for n, v in headers}
        given = carrier.get(REQUEST_ID, "")
        self.id = given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8)
        self.fields: dict[str, Any] = {
            "request_id": self.id,
            "method": method,
            "path": path[:LONGEST_PATH],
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
        if self._span:
            end_span(self._span, self._protocol, self.fields, route)
        if self._logged:
            self.fields["ms"] = round(1000 * (perf_counter() - self._start), 3)
            with self:
                log.info("request")


def note(**fields: object) -> None:
    """Add to what the line and the span say of the request in hand, if there is one."""
    if isinstance(current := request_fields.get(), dict):
        current.update(fields)
