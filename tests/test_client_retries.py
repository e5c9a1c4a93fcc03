"""What the client does when a server, or something in front of it, misbehaves."""

import asyncio
import gzip
import json
import os
import socket
import ssl
import subprocess
import threading

import httpx
import numpy as np
import pytest

from tensorkiln import errors
from tensorkiln.client import Client, TimedOut, Unreachable, session, transports
from tests.clients import CLIENTS
from tests.stand import Stand

X = {"x": np.float32([1])}
OUTPUTS = [{"name": "y", "datatype": "FP32", "shape": [1], "data": [2]}]
FINE = 200, {}, json.dumps({"outputs": OUTPUTS, "deleted": ["1"]}).encode()
CALLS = {
    "status": lambda client: client.status("m"),
    "alias": lambda client: client.set_alias("m", "a", 1),
    "infer": lambda client: client.infer("m", X),
    "upload": lambda client: client.upload("m", b"model", wait=False),
    "delete": lambda client: client.delete("m"),
}


def refusal(status, code):
    return status, {"retry-after": "1"}, json.dumps({"error": "no", "code": code}).encode()


@pytest.fixture(params=CLIENTS)
def connect(request, monkeypatch):
    monkeypatch.setattr(session, "_LONGEST_PAUSE", 0)
    return request.param


@pytest.mark.parametrize(
    ("fault", "retried"),
    [
        (refusal(503, "overloaded"), set(CALLS)),
        (b"", {"status", "alias"}),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{}", {"status", "alias"}),
        ((502, {}, b"<html>Bad Gateway"), {"status", "alias"}),
        (refusal(504, "deadline_exceeded"), set()),
        (refusal(500, "internal"), set()),
    ],
    ids=["overloaded", "hung-up", "cut-short", "gateway", "deadline", "internal"],
)
def test_only_what_is_safe_is_retried(connect, fault, retried):
    with Stand(lambda _: fault if len(stand.received) == 1 else FINE) as stand:
        for name, call in CALLS.items():
            stand.received.clear()
            with connect(stand.url) as client:
                if name in retried:
                    call(client)
                    assert stand.received[0] == stand.received[1]
                else:
                    with pytest.raises(errors.KilnError):
                        call(client)
                    assert len(stand.received) == 1


def test_retries_end_and_a_new_code_is_kept(connect):
    answers = [refusal(503, "not_ready")] * 3 + [refusal(418, "from_the_future")]
    with Stand(lambda _: answers.pop(0)) as stand, connect(stand.url, retries=2) as client:
        with pytest.raises(errors.NotReady):
            client.status("m")
        with pytest.raises(errors.KilnError) as failed:
            client.status("m")
    assert (failed.value.code, failed.value.status) == ("from_the_future", 418)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.0 200 OK\r\n\r\n" + FINE[2],
        b"HTTP/1.1 103 Early Hints\r\nlink: x\r\n\r\nHTTP/1.1 200 OK\r\nconnection: close\r\n"
        b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(FINE[2]), FINE[2]),
        (200, {"content-encoding": "gzip"}, gzip.compress(FINE[2])),
    ],
    ids=["until-closed", "chunked", "gzip"],
)
def test_a_proxy_may_frame_a_reply_its_own_way(connect, answer):
    with Stand(lambda _: answer) as stand, connect(stand.url, retries=0) as client:
        assert [client.infer("m", X)["y"].tolist() for _ in range(2)] == [[2], [2]]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, {}, b"<html>"), "did not answer with"),
        ((200, {"content-encoding": "gzip"}, b"plain"), "broke"),
        (b"SSH-2.0\r\n", "not HTTP"),
        ((301, {"location": "/elsewhere"}, b""), "points to '/elsewhere'"),
    ],
)
def test_another_kind_of_server_gets_a_message(connect, answer, words):
    with Stand(lambda _: answer) as stand, connect(stand.url) as client:
        for call in (CALLS["status"], CALLS["infer"]):
            with pytest.raises(errors.KilnError, match=words):
                call(client)


def test_silence_and_absence(connect):
    done = threading.Event()
    with Stand(lambda _: done.wait() and b"") as stand, connect(stand.url, timeout=0.2) as client:
        with pytest.raises(TimedOut):
            client.status("m")
        done.set()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unheard.getsockname()[1]}"
        with connect(url) as client, pytest.raises(Unreachable, match="cannot connect"):
            client.delete("m")


def test_tls_needs_a_certificate_that_is_trusted(connect, tmp_path, monkeypatch):
    pem = tmp_path / "own.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout /dev/stdout"
    command += " -addext subjectAltName=IP:127.0.0.1"
    pem.write_bytes(subprocess.run(command.split(), capture_output=True, check=True).stdout)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    large = np.random.default_rng(0).random(1 << 18)
    with Stand(lambda _: FINE, tls) as stand:
        with connect(stand.url, retries=0) as client, pytest.raises(Unreachable, match="verify"):
            client.status("m")
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        with connect(stand.url) as client:
            assert client.infer("m", {"x": large})["y"].tolist() == [2]
    assert stand.received[0].body.endswith(large.tobytes())


def test_proxy_variables_apply_to_other_hosts_only(monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "near.invalid")
    hosts = ("localhost", "near.invalid", "far.invalid")
    chosen = [transports._proxy_for(httpx.URL(f"http://{host}")) for host in hosts]
    assert chosen == [None, None, "http://proxy.invalid:3128"]


def test_a_forked_child_does_not_share_a_connection(monkeypatch):
    with Stand(lambda _: FINE) as stand, Client(stand.url) as client:
        client.status("m")
        client.status("m")
        monkeypatch.setattr(os, "getpid", lambda: -1)
        client.status("m")
    assert len(stand.callers) == 2


def test_the_url_and_key_come_from_the_environment(monkeypatch):
    with Stand(lambda _: FINE) as stand:
        monkeypatch.setenv("TENSORKILN_URL", stand.url)
        monkeypatch.setenv("TENSORKILN_KEY", "sesame\n")
        with Client(headers={"X-Request-Id": "mine"}) as client:
            client.status("m")
        [headers] = [each.headers for each in stand.received]
        assert (headers["authorization"], headers["x-request-id"]) == ("Bearer sesame", "mine")
        for options in ({"key": "a\r\nb: c"}, {"headers": {"a": "b\nc: d"}}, {"url": "ftp://"}):
            with pytest.raises(errors.InvalidRequest):
                Client(**options)


def test_a_transport_of_the_callers_own_is_used(connect):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=FINE[2]))
    with connect(transport=transport) as client:
        assert client.infer("m", X)["y"].tolist() == [2]


def test_the_blocking_client_works_inside_an_event_loop(monkeypatch, tmp_path):
    """As in a notebook. Connecting, reading a file and pausing must all stay off that loop."""
    monkeypatch.setattr(session, "_LONGEST_PAUSE", 0.01)
    (path := tmp_path / "model").write_bytes(b"weights")
    answers = [refusal(503, "overloaded"), FINE]

    async def cell(url):
        with Client(url) as client:
            client.upload("m", path, wait=False)

    with Stand(lambda _: answers.pop(0)) as stand:
        asyncio.run(cell(stand.url))
    assert b"weights" in stand.received[1].body
