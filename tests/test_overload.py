"""Deadlines, full queues, runaways and stalled clients, through both HTTP lanes and gRPC."""

import json
import select
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from tensorkiln.machine import cpu_count
from tests.metrics import figure
from tests.networks import floats, model, scale
from tests.rpc import Http2, framed, infer_request
from tests.server import Server, encode_request, wait_for
from tests.sockets import Wire, request_bytes

FOREVER = 2**60
MIB = 1 << 20
LOOP = """(int64 turns, float[N] ballast) => (float y, float[N] z) {
    y = Loop (turns, "", start) <body = b (int64 i, bool c, float v) => (bool d, float w) {
        d = Identity(c)
        w = Neg(v)
    }>
    z = Neg(ballast)
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = {"max-queue": "4", "max-queue-bytes": "32MiB", "max-response": "40MiB"}
    flags = [f"--{name}={value}" for name, value in (limits | {"client-timeout": "1"}).items()]
    tight = Server(tmp_path_factory.mktemp("overload"), "--grpc-port=0", *flags)
    yield tight
    tight.stop()
    assert "Traceback" not in tight.log, tight.log


@pytest.fixture(autouse=True)
def nothing_is_left_held(server):
    yield
    wait_for(lambda: figure(server, "held_bytes") == figure(server, "pending_requests") == 0, 20)


@pytest.fixture(params=["", "?general"], ids=["fast lane", "FastAPI"])
def lane(request):
    return request.param


@pytest.fixture(scope="module")
def loop(server):
    return server.serve(model(LOOP, start=np.float32(1)))


@pytest.fixture(scope="module")
def double(server):
    return server.serve(scale(2))


@pytest.fixture(scope="module")
def ones(server):
    graph = "(int64[1] size) => (float[N] y) { y = Expand(one, size) }"
    return server.serve(model(graph, one=np.float32([1])))


@pytest.fixture
def send(server):
    """Sends bytes on a connection of their own."""
    with ExitStack() as stack:

        def on_a_new_wire(data):
            wire = stack.enter_context(Wire(server))
            wire.send(data)
            return wire

        yield on_a_new_wire


def ask(served, lane, **inputs):
    body, headers = encode_request(inputs, binary=True)
    return request_bytes(f"{served.path}/infer{lane}", body, headers)


def spin(loop, lane, turns, ballast=1):
    return ask(loop, lane, turns=np.int64(turns), ballast=np.zeros(ballast, np.float32))


def spin_within(loop, lane, turns, seconds):
    body, _ = encode_request({"turns": np.int64(turns), "ballast": floats(1)}, binary=False)
    body = json.loads(body) | {"parameters": {"timeout": int(seconds * 1e6)}}
    return request_bytes(f"{loop.path}/infer{lane}", json.dumps(body).encode())


def await_pending(server, count):
    wait_for(lambda: figure(server, "pending_requests") == count, 20)


def await_rest(server):
    api = server.api_process()
    wait_for(lambda: api.cpu_percent(0.1) < 15, 8)


def test_a_deadline_answers_and_stops_an_endless_run(server, loop, lane, send):
    before = figure(server, "requests_total", outcome="deadline_exceeded")
    for wire in [send(spin_within(loop, lane, FOREVER, 0.2)) for _ in range(3)]:
        status, _, body = wire.reply()
        assert (status, json.loads(body)["code"]) == (504, "deadline_exceeded")
    assert figure(server, "requests_total", outcome="deadline_exceeded") == before + 3
    wire.send(spin(loop, lane, 3))
    assert wire.outputs()["y"] == -1
    await_rest(server)


def test_a_full_queue_refuses_and_starves_nobody_until_its_clients_leave(
    server, loop, double, lane, send
):
    wires = [send(spin(loop, lane, FOREVER)) for _ in range(4)]
    await_pending(server, 4)
    # It is not even parsed.
    late = send(request_bytes(f"{loop.path}/infer{lane}", b"{" * MIB))
    status, headers, body = late.reply()
    assert (status, headers["retry-after"], json.loads(body)["code"]) == (503, "1", "overloaded")
    late.send(ask(double, lane, x=np.float32([4])))
    assert late.outputs()["y"] == [8]

    before = figure(server, "requests_total", outcome="cancelled")
    for wire in wires:
        wire.socket.shutdown(socket.SHUT_RDWR)
    await_pending(server, 0)
    assert figure(server, "requests_total", outcome="cancelled") == before + 4
    await_rest(server)


def test_one_model_gets_half_of_the_bytes(server, loop, double, lane, send):
    for _ in range(2):
        send(spin(loop, lane, FOREVER, ballast=2 * MIB))
    await_pending(server, 2)
    assert "--max-queue-bytes" in send(spin(loop, lane, 1, ballast=MIB // 2)).outputs()["error"]
    assert len(send(ask(double, lane, x=floats(MIB // 2))).outputs()["y"]) == MIB // 2


def test_bodies_that_are_still_arriving_count(server, double, lane, send):
    request = ask(double, lane, x=floats(MIB - 100))
    wires = [send(request[:-1]) for _ in range(12)]
    assert figure(server, "held_bytes") <= 32 * MIB
    for wire in wires:
        with suppress(ConnectionError):
            wire.send(request[-1:])
    assert 503 in [wire.reply()[0] for wire in wires]


def test_an_answer_over_the_limit_is_refused(ones, lane, send):
    refusal = send(ask(ones, lane, size=np.int64([11 * MIB]))).outputs()
    assert (refusal["code"], "--max-response" in refusal["error"]) == ("too_large", True)


def test_answers_count_until_they_are_read(server, ones, send):
    wires = [send(ask(ones, "", size=np.int64([5 * MIB]))) for _ in range(4)]
    assert {wire.socket.recv(12) for wire in wires} == {b"HTTP/1.1 200", b"HTTP/1.1 503"}
    assert figure(server, "held_bytes") <= 32 * MIB


@pytest.fixture
def full(server, loop, send):
    """The model `loop`, with no place left in its queue."""
    for _ in range(4):
        send(spin(loop, "", FOREVER))
    await_pending(server, 4)
    return loop


def assert_is_paced(be_refused):
    """Ten refusals are prompt, and the rest a tenth of a second apart."""
    began = time.monotonic()
    for _ in range(14):
        be_refused()
    assert time.monotonic() - began > 0.35


def test_a_client_that_retries_at_once_is_slowed(full, double, lane, send):
    def be_refused():
        wire.send(spin(full, lane, 1))
        assert wire.reply()[0] == 503

    wire = send(b"")
    assert_is_paced(be_refused)
    wire.send(spin(full, lane, 1) + ask(double, lane, x=np.float32([4])))
    assert (wire.reply()[0], wire.outputs()["y"]) == (503, [8])


@pytest.mark.parametrize("method", ["ModelInfer", "ModelStreamInfer"])
def test_a_grpc_client_that_retries_at_once_is_slowed(server, full, method):
    def be_refused():
        reply = wire.reply(wire.ask(framed(infer_request(full.name, floats(1))), method))
        assert "--max-queue" in f"{reply.headers} {reply.data}"

    with Http2(server) as wire:
        assert_is_paced(be_refused)


@pytest.mark.parametrize("part", ["head", "body"])
def test_a_client_that_trickles_is_dropped(double, part, send):
    requests = [ask(double, lane, x=floats(1000)) for lane in ("", "?general")]
    wires = [send(r[: r.index(b"localhost") if part == "head" else -3000]) for r in requests]
    for wire in wires:
        while not select.select([wire.socket], [], [], 0.1)[0]:
            wire.send(b"a")
        assert wire.outputs()["code"] == "client_stalled"


def test_a_client_that_is_idle_or_waits_is_not_dropped(loop, double, send):
    idle = send(ask(double, "", x=np.float32([1])))
    idle.outputs()
    for wire in [send(spin_within(loop, lane, FOREVER, 1.6)) for lane in ("", "?general")]:
        assert wire.reply()[0] == 504
    idle.send(ask(double, "", x=np.float32([2])))
    assert idle.outputs()["y"] == [4]


def test_a_client_that_does_not_read_is_dropped(server, ones, send):
    wires = [send(ask(ones, lane, size=np.int64([4 * MIB]))) for lane in ("", "?general")]
    for wire in wires:
        assert select.select([wire.socket], [], [], 20)[0]
    wait_for(lambda: figure(server, "held_bytes") > 0, 20)
    wait_for(lambda: figure(server, "held_bytes") == 0, 20)
    for wire in wires:
        with suppress(ConnectionError):
            assert len(wire.reply()[2]) < 16 * MIB


def test_endless_headers_are_refused(send):
    wire = send(b"GET /v2/health/live HTTP/1.1\r\nX: ")
    while not select.select([wire.socket], [], [], 0.01)[0]:
        wire.send(b"a" * 8192)
    assert wire.outputs()["code"] == "too_large"


def test_large_json_is_converted_in_another_process(server, double):
    x = floats(500_000)
    x[7] = np.nan
    np.testing.assert_array_equal(double.infer({"x": x}, binary=False)["y"], x * 2)
    refusal = double.post({"x": x.astype(np.float64)}, binary=False).json()
    assert (refusal["code"], "expected FP32" in refusal["error"]) == ("invalid_tensor", True)
    children = server.api_process().children()
    assert any("tensorkiln.serving.helpers" in child.cmdline() for child in children)


def test_the_settings_bound_the_time_of_a_request_and_the_work_in_a_queue(start):
    server = start("--request-timeout=2", "--max-wait=0.001")
    loop = server.serve(model(LOOP, start=np.float32(1)))
    loop.infer({"turns": np.int64(20_000), "ballast": floats(1)})
    with ExitStack() as stack:
        wires = [stack.enter_context(Wire(server)) for _ in range(cpu_count() + 2)]
        began = time.monotonic()
        for wire in wires:
            # A request cannot lengthen its deadline.
            wire.send(spin_within(loop, "", FOREVER, 1000))
        wait_for(lambda: figure(server, "requests_total", outcome="overloaded"))
        # Those that were let in still get their replies.
        server.process.terminate()
        errors = [wire.outputs()["error"] for wire in wires]
    assert time.monotonic() - began >= 2
    assert server.process.wait(30) == 0
    assert sum("--max-wait" in error for error in errors) == 1
    assert sum("deadline of 2 s" in error for error in errors) == len(errors) - 1
