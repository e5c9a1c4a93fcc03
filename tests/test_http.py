"""The fast lane keeps HTTP's rules."""

import signal

import numpy as np
import pytest

from tests.networks import floats, model, scale
from tests.server import encode_request, wait_for
from tests.sockets import Wire, infer_bytes, request_bytes


@pytest.fixture(scope="module")
def double(server):
    return server.serve(scale(2))


def ask(served, value, **headers):
    return infer_bytes(served, {"x": np.float32([value])}, headers)


def test_pipelined_replies_keep_their_order_across_lanes(server, double):
    health = request_bytes("/v2/health/live", method="GET")
    broken = request_bytes(f"{double.path}/infer", b"{")
    with Wire(server) as wire:
        for _ in range(3):
            wire.send(ask(double, 1) + health + ask(double, 2) + broken + ask(double, 3))
            assert wire.outputs()["y"] == [2]
            assert wire.reply()[2] == b'{"live":true}'
            assert wire.outputs()["y"] == [4]
            assert wire.outputs()["code"] == "invalid_request"
            assert wire.outputs()["y"] == [6]
        wire.send(broken + ask(double, 4))
        assert wire.outputs()["code"] == "invalid_request"
        assert wire.outputs()["y"] == [8]


def test_a_request_that_trickles_in(server, double):
    with Wire(server) as wire:
        for byte in ask(double, 5):
            wire.send(bytes([byte]))
        assert wire.outputs()["y"] == [10]


def test_expect_continue_and_chunked_bodies(server, double):
    body, _ = encode_request({"x": np.float32([4])}, binary=False)
    path = f"{double.path}/infer"
    with Wire(server) as wire:
        wire.send(request_bytes(path, body, {"Expect": "100-continue"})[: -len(body)])
        assert wire.reply()[0] == 100
        wire.send(body)
        assert wire.outputs()["y"] == [8]
        chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        wire.send(
            request_bytes(path, chunks, {"Content-Length": None, "Transfer-Encoding": "chunked"})
        )
        assert wire.outputs()["y"] == [8]


def test_connection_close_is_honoured(server, double):
    with Wire(server) as wire:
        wire.send(ask(double, 1, Connection="close"))
        assert wire.outputs()["y"] == [2]
        assert wire.reader.read() == b""


def test_large_replies_to_a_client_that_reads_late(server, double):
    x = floats(2_000_000)
    with Wire(server) as wire:
        wire.send(infer_bytes(double, {"x": x}) + ask(double, 1))
        np.testing.assert_array_equal(wire.outputs()["y"], x * 2)
        assert wire.outputs()["y"] == [2]


def test_clients_that_leave_harm_nobody(server, double):
    for cut in (30, -1, None):
        with Wire(server) as wire:
            wire.send(ask(double, 1)[:cut])
    assert double.infer({"x": np.float32([1])})["y"] == [2]


def test_unknown_routes_and_methods_get_the_error_document(server, double):
    assert server.http.get("/nowhere").json()["code"] == "not_found"
    response = server.http.get(f"{double.path}/infer")
    assert (response.status_code, response.json()["code"]) == (405, "invalid_request")
    assert "/v2/models/{name}/infer" in server.http.get("/openapi.json").json()["paths"]


def test_limits_refuse_before_the_body_is_sent(start):
    server = start("--max-request", "1KiB", env={"TENSORKILN_MAX_UPLOAD": "2KiB"})
    served = server.serve(scale(2))
    for path in (f"{served.path}/infer", served.path):
        with Wire(server) as wire:
            wire.send(request_bytes(path, headers={"Content-Length": 10**9}))
            assert wire.outputs()["code"] == "too_large"
    assert server.upload(iter([bytes(1024)] * 3)).status_code == 413


def test_sigterm_lets_a_request_finish(start):
    server = start()
    served = server.serve(scale(2))
    with Wire(server) as wire, Wire(server) as idle:
        for connection in (wire, idle):
            connection.send(ask(served, 1))
            connection.outputs()
        wire.send(ask(served, 3)[:-1])
        server.http.get("/v2/health/live")
        server.process.send_signal(signal.SIGTERM)
        assert idle.reader.read() == b""
        wire.send(ask(served, 3)[-1:])
        assert wire.outputs()["y"] == [6]
    assert server.process.wait(30) == 0


def test_a_slow_run_does_not_hold_up_the_event_loop(start):
    graph = """(int64 turns) => (float y) {
        y = Loop (turns, "", start) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c)
            w = Neg(v)
        }>
    }"""
    server = start()
    served = server.serve(model(graph, start=np.float32(1)))
    # Cheap runs of the same shape must not earn it a place on the event loop.
    for _ in range(5):
        assert served.infer({"turns": np.int64(1)})["y"] == -1
    api = server.api_process()
    before = api.cpu_times().user
    with Wire(server) as wire:
        wire.send(infer_bytes(served, {"turns": np.int64(2**60)}))
        wait_for(lambda: api.cpu_times().user > before + 0.2)
        assert server.http.get("/v2/health/live", timeout=20).is_success
    server.kill()
