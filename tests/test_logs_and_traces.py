"""What a server says of its requests, in its log and to a collector that the test runs."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tensorkiln import logs
from tensorkiln.api import traces
from tensorkiln.api.observer import Observer
from tensorkiln.settings import Settings
from tests.server import Server
from tests.stand import Stand

FAHRENHEIT = (Path(__file__).parent.parent / "models/fahrenheit.onnxtxt").read_bytes()
KEY, DATUM = "open-sesame", 987654321
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
# A connection that is to close is left to FastAPI.
LANES = {"fast": {}, "full": {"connection": "close"}}


def request(value):
    return {"inputs": [{"name": "celsius", "datatype": "FP32", "shape": [1], "data": [value]}]}


def ask_by_grpc(port):
    celsius = triton.InferInput("celsius", [1], "FP32")
    celsius.set_data_from_numpy(np.float32([DATUM]))
    headers = {"authorization": f"Bearer {KEY}", "traceparent": f"00-{TRACE}-{PARENT}-01"}
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        client.infer("f", [celsius], headers=headers | {"x-request-id": "grpc-good"})
        with pytest.raises(triton.InferenceServerException):
            client.infer("absent", [celsius], headers=headers | {"x-request-id": "grpc-bad"})


def attributes(item):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in item.attributes}


class Record:
    """All that one server logged and exported, from its start to its end."""

    def __init__(self, log, exports):
        self.lines = [json.loads(line) for line in log.splitlines()]
        self.raw = log.encode() + b"".join(exports)
        batches = [otlp.ExportTraceServiceRequest.FromString(each) for each in exports]
        self.sources = [source for batch in batches for source in batch.resource_spans]
        self.spans = [s for source in self.sources for own in source.scope_spans for s in own.spans]

    def of(self, request_id):
        [line] = [each for each in self.lines if each.get("request_id") == request_id]
        [span] = [s for s in self.spans if attributes(s)["tensorkiln.request_id"] == request_id]
        return line, span


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    with Stand(lambda _: (200, {}, b"")) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "TENSORKILN_ADMIN_KEY": KEY}
        # So late that only the flush at shutdown can deliver.
        env["OTEL_BSP_SCHEDULE_DELAY"] = "600000"
        server = Server(
            tmp_path_factory.mktemp("observed"), "--access-log", "--grpc-port", "0", env=env
        )
        try:
            server.http.headers["authorization"] = f"Bearer {KEY}"
            path = server.serve(FAHRENHEIT, "f").path + "/infer"
            for lane, headers in LANES.items():
                headers = headers | {"traceparent": f"00-{TRACE}-{PARENT}-01"}
                for name, value in ((f"{lane}-good", DATUM), (f"{lane}-bad", str(DATUM))):
                    named = headers | {"X-Request-Id": name}
                    server.http.post(path, json=request(value), headers=named)
            server.http.get(f"/v2/models/{KEY}?key={KEY}", headers={"x-request-id": "astray"})
            ask_by_grpc(re.search(r"gRPC on port (\d+)", server.log)[1])
        finally:
            server.stop()
    return Record(server.log, [each.body for each in collector.received])


@pytest.mark.parametrize("lane", LANES)
def test_a_request_has_a_line_and_a_span_in_its_callers_trace(record, lane):
    line, span = record.of(f"{lane}-good")
    assert (line["status"], line["model"], line["version"]) == (200, "f", "1")
    assert line["trace_id"] == span.trace_id.hex() == TRACE
    assert (span.name, span.parent_span_id.hex()) == ("POST /v2/models/{name}/infer", PARENT)
    assert attributes(span)["http.response.status_code"] == 200

    line, span = record.of(f"{lane}-bad")
    assert (line["status"], line["code"]) == (400, "invalid_tensor")
    assert attributes(span)["tensorkiln.error_code"] == "invalid_tensor"


def test_so_has_a_grpc_call(record):
    line, span = record.of("grpc-good")
    assert (line["status"], line["model"], line["trace_id"]) == ("OK", "f", TRACE)
    assert span.name == "inference.GRPCInferenceService/ModelInfer"
    assert span.parent_span_id.hex() == PARENT
    assert attributes(record.of("grpc-bad")[1])["rpc.response.status_code"] == "NOT_FOUND"


def test_neither_keys_nor_tensors_nor_probes_are_recorded(record):
    assert record.of("astray")[0]["status"] == 404
    for private in (KEY, str(DATUM), "/health/"):
        assert private.encode() not in record.raw
    assert attributes(record.sources[0].resource)["service.name"] == "tensorkiln"


@pytest.mark.parametrize("lane", LANES)
def test_ids_are_echoed_or_made_with_nothing_switched_on(server, lane):
    path = server.serve(FAHRENHEIT).path + "/infer"

    def id_of(value, **headers):
        reply = server.http.post(path, json=request(value), headers=LANES[lane] | headers)
        return reply.headers["x-request-id"]

    assert [id_of(1, **{"x-request-id": each}) for each in "ab"] == ["a", "b"]
    assert id_of("bad") != id_of("bad")
    assert id_of(1, **{"x-request-id": 'a "b"'}).isalnum()
    assert "request_id" not in server.log


@pytest.fixture
def logged(capsys):
    root, own = logging.getLogger(), logging.getLogger("tensorkiln")
    handlers, level = root.handlers[:], own.level
    root.handlers.clear()

    def log(message, style="json", **options):
        logs.configure(Settings(log_format=style, api_key=KEY))
        own.error(message, **options)
        return capsys.readouterr().err

    yield log
    root.handlers[:] = handlers
    own.setLevel(level)
    logging.captureWarnings(False)


@pytest.mark.parametrize(
    "message",
    [
        "postgresql://kiln:hunter2@db/kiln is down",
        "postgresql://kiln:p@ss/hunter2@db/kiln is down",
        "postgresql://db/kiln?user=kiln&password=hunter2 is down",
        "s3://bucket/blob?X-Amz-Signature=hunter2 is down",
        "Authorization: Bearer hunter2 is down",
        f"{KEY} is down",
    ],
)
def test_secrets_are_hidden(logged, message):
    line = json.loads(logged(message, exc_info=OSError(message)))
    for text in (line["message"], line["exception"]):
        assert text.strip().endswith("is down")
        assert "hunter2" not in text
        assert KEY not in text


def test_a_fault_in_inference_is_logged_without_its_words(logged):
    observation = Observer(None, access_log=False).begin("/v2/models/m/infer", [])
    with observation:
        line = json.loads(logged("it failed", exc_info=ValueError(f"cannot use {DATUM}")))
    assert line["request_id"] == observation.id
    assert line["exception"].endswith("ValueError")


def test_text_cannot_forge_a_line(logged):
    assert logged("a\nb\x1b[2J", "text").endswith(" ERROR a\\nb\\x1b[2J\n")


def test_the_standard_variables_choose_the_transport_and_the_name(monkeypatch):
    received = []

    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _):
            received.extend(request.resource_spans)
            return otlp.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=ours")
    with traces.tracing() as tracer:
        tracer.start_span("work").end()
    collector.stop(None)
    assert [attributes(each.resource)["service.name"] for each in received] == ["ours"]

    for name, value in (("OTEL_SDK_DISABLED", "true"), ("OTEL_TRACES_EXPORTER", "none")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            with traces.tracing() as tracer:
                assert tracer is None
