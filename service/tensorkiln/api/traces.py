"""Sends spans to the collector that the standard `OTEL_` variables name.

FastAPI's own `telemetry` stays off: it sees neither the fast lane nor gRPC, and cannot export by
gRPC.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from opentelemetry.trace import Span, StatusCode, Tracer

from tensorkiln import __version__
from tensorkiln.logs import without_secrets

Protocol: TypeAlias = Literal["http", "grpc"]

# OpenTelemetry's names for the fields of a log line.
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


@contextmanager
def tracing() -> Iterator[Tracer | None]:
    """None unless a collector is named. Spans that still wait are sent as the block ends."""
    if not _is_wanted():
        yield None
        return
    # Imported late, so that a server without traces spends no time or memory on them.
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    transport = "grpc" if _otlp("PROTOCOL") == "grpc" else "http"
    module = importlib.import_module(
        f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter"
    )
    defaults = Resource.create({"service.name": "tensorkiln", "service.version": __version__})
    provider = TracerProvider(resource=defaults.merge(OTELResourceDetector().detect()))
    provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter()))
    try:
        yield provider.get_tracer("tensorkiln", __version__)
    finally:
        provider.shutdown()


def end_span(span: Span, protocol: Protocol, fields: dict[str, Any], route: str | None) -> None:
    """`fields` are those of the request's line in the log."""
    if not span.is_recording():
        return
    names, status = _ATTRIBUTES[protocol], fields["status"]
    attributes = {
        names[name]: without_secrets(value) if name in _FROM_THE_URL else value
        for name, value in fields.items()
        if name in names
    }
    if protocol == "grpc":
        attributes["rpc.system.name"] = "grpc"
        span.update_name(attributes["rpc.method"])
    elif route:
        attributes |= {"http.route": route, "url.scheme": "http"}
        span.update_name(f"{fields['method']} {route}")
    if status in _GRPC_FAULTS if protocol == "grpc" else status >= 500:
        attributes["error.type"] = fields.get("code", str(status))
        span.set_status(StatusCode.ERROR)
    span.set_attributes(attributes)
    span.end()


def _is_wanted() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not disabled and ("otlp" in exporters if exporters else bool(_otlp("ENDPOINT")))


def _otlp(setting: str) -> str | None:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}")
    return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}")
