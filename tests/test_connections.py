"""Framing that the fast lane does itself, and habits of real clients."""

import select
import socket
import threading

import numpy as np
import pytest

from tests.networks import scale
from tests.sockets import Wire, infer_bytes, request_bytes


@pytest.fixture(scope="module")
def double(server):
    return server.serve(scale(2))


def ask(served, value, headers=None):
    return infer_bytes(served, {"x": np.float32([value])}, headers)


def test_requests_may_be_cut_anywhere(server, double):
    data = ask(double, 1) + ask(double, 2)
    with Wire(server) as wire:
        for cut in range(1, len(data), 7):
            wire.send(data[:cut])
            # By the time that this is answered, the first piece has been read.
            server.http.get("/v2/health/live")
            wire.send(data[cut:])
            assert [wire.outputs()["y"].item() for _ in range(2)] == [2, 4]


@pytest.mark.parametrize("lane", ["", "?general"])
def test_a_body_that_looks_like_a_request_stays_a_body(server, double, lane):
    inner = ask(double, 1)
    with Wire(server) as wire:
        wire.send(request_bytes(f"{double.path}/infer{lane}", inner)[: -len(inner)])
        server.http.get("/v2/health/live")
        wire.send(inner)
        assert wire.outputs()["code"] == "invalid_request"
        wire.send(ask(double, 3))
        assert wire.outputs()["y"] == [6]


def test_an_offer_of_http2_is_passed_over(server, double):
    """Java's HttpClient makes it by default, and so does `curl --http2`."""
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    upload = request_bytes("/v2/models/offered?wait=true", scale(3).SerializeToString(), offer)
    with Wire(server) as wire:
        wire.send(upload)
        assert wire.reply()[0] == 201
        wire.send(ask(double, 1, offer))
        assert wire.outputs()["y"] == [2]


def test_each_request_keeps_its_own_id(server, double):
    with Wire(server) as wire:
        for number in range(40):
            wire.send(ask(double, number, {"X-Request-ID": f"request-{number}"}))
            assert wire.reply()[1]["x-request-id"] == f"request-{number}"


def test_a_long_pipeline_is_read_only_as_it_is_answered(server):
    request, sent = request_bytes("/v2/health/live", headers={"X": "a" * 4000}, method="GET"), []

    def flood():
        try:
            while len(sent) < 20_000:
                sent.append(wire.send(request))
        except OSError:
            pass

    with Wire(server) as wire:
        sender = threading.Thread(target=flood)
        sender.start()
        for _ in range(400):
            assert wire.reply()[0] == 200
        wire.socket.shutdown(socket.SHUT_RDWR)
        sender.join()
    # The sockets' own buffers hold a few thousand.
    assert len(sent) < 15_000


def test_endless_trailers_are_refused(server, double):
    chunked = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    with Wire(server) as wire:
        wire.send(request_bytes(f"{double.path}/infer", b"1\r\n{\r\n0\r\nX: ", chunked))
        while not select.select([wire.socket], [], [], 0.01)[0]:
            wire.send(b"a" * 8192)
        assert wire.outputs()["code"] == "too_large"
