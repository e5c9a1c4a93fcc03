"""Sends spans to the collector that the standard `OTEL_` variables name.

FastAPI's own `telemetry` stays off: it sees neither the fast lane nor gRPC, and cannot export by
gRPC.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import Tracer

from tensorkiln import __version__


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


def _is_wanted() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not disabled and ("otlp" in exporters if exporters else bool(_otlp("ENDPOINT")))


def _otlp(setting: str) -> str | None:
    own = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}")
    return own or os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}")
