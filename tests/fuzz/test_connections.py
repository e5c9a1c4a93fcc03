"""However requests are framed, queued and cut into packets, each gets its own reply, in order."""

import gzip
import json
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from tests.fuzz import assert_tells_no_path, mutated, seeds
from tests.networks import model, scale
from tests.server import decode_reply, encode_request
from tests.sockets import Wire, request_bytes

# Its cost is not fixed by its shapes, so it runs on a thread and its replies come late.
LOOP = """(float[N] x) => (float[N] y) {
    y = Loop (rounds, "", x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
        d = Identity(c)
        w = Neg(v)
    }>
}"""


class Message(NamedTuple):
    data: bytes
    status: int
    answer: object = None
    closes: bool = False


@pytest.fixture(scope="module")
def factors(server):
    models = {2: scale(2), 3: scale(3), -1: model(LOOP, rounds=np.int64(101))}
    served = {factor: server.serve(proto) for factor, proto in models.items()}
    for each in served.values():
        each.infer({"x": np.float32([1])})
    return {each.name: factor for factor, each in served.items()}


def chunked(body, rng):
    pieces = cut(body, rng, [])
    extension, trailer = rng.choice([b"", b";a=b"]), rng.choice([b"", b"Sum: 1\r\n"])
    chunks = (b"%x%b\r\n%b\r\n" % (len(piece), extension, piece) for piece in pieces)
    return b"".join(chunks) + b"0\r\n%b\r\n" % trailer


def cut(data, rng, borders):
    """At random places, and at or beside the borders."""
    places = {rng.randint(0, len(data)) for _ in range(rng.choice([0, 0, 1, 3, 10]))}
    places |= {at + rng.choice([0, 0, 0, -2, -1, 1]) for at in borders if rng.random() < 0.4}
    ends = sorted({0, len(data)} | {at for at in places if 0 < at < len(data)})
    return [data[start:end] for start, end in pairwise(ends)]


def inference(factors, rng):
    name = rng.choice(sorted(factors))
    # Few lengths, so that the same heads and shapes come again and the fast lane learns them.
    x = np.full(rng.choices([1, 3, 30_000], [20, 8, 1])[0], rng.randrange(10**5, 10**6), "f")
    path, status = f"/v2/models/{name}/infer", 200
    body, headers = encode_request({"x": x}, binary=rng.random() < 0.3)
    match rng.randrange(16):
        case 0:
            path, headers = f"/v1/models/{name}:predict", {}
            body = json.dumps({"inputs": x.tolist()}).encode()
        case 1:
            path, status = "/v2/models/absent/infer", 404
        case 2:
            # A body that would be answered if it were taken for a request.
            body, headers, status = request_bytes("/v2/health/live", method="GET"), {}, 400
        case 3:
            body, headers, status = b"", {}, 400
    return path, body, headers, status, x * factors[name] if status == 200 else None


def message(factors, rng):
    if rng.random() < 0.08:
        return Message(request_bytes("/v2/health/live", method="GET"), 200)
    path, body, headers, status, answer = inference(factors, rng)

    def sometimes():
        return rng.random() < 0.07

    if body and sometimes():
        body, headers["Content-Encoding"] = gzip.compress(body), "gzip"
    if sometimes():
        body = chunked(body, rng)
        headers |= {"Transfer-Encoding": "chunked", "Content-Length": None}
    for name, value in (("Expect", "100-continue"), ("Accept-Encoding", "gzip"), ("X-Pad", "")):
        if sometimes():
            headers[name] = value or "x" * rng.choice([1, 9000])
    if sometimes():
        headers |= {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    if closes := rng.random() < 0.02:
        headers["Connection"] = "close"
    blank = b"\r\n" if sometimes() else b""
    return Message(blank + request_bytes(path, body, headers), status, answer, closes)


def send(wire, datas, rng):
    data = b"".join(datas)
    borders = [match.end() for match in re.finditer(b"\r\n\r\n", data)]
    borders += np.cumsum(list(map(len, datas))).tolist()
    # The server may have answered and closed before the last piece.
    with suppress(ConnectionError):
        for piece in cut(data, rng, borders):
            wire.send(piece)
            time.sleep(rng.choice([0, 0.0002, 0.002]))


def expect(wire, sent):
    while (reply := wire.reply())[0] == 100:
        assert b"Expect" in sent.data, "100 Continue came to a request that did not ask"
    status, headers, body = reply
    body = gzip.decompress(body) if headers["content-encoding"] else body
    assert status == sent.status, body
    if sent.answer is not None:
        is_predict = b":predict" in sent.data[:200]
        y = json.loads(body)["outputs"] if is_predict else decode_reply(body, headers)["y"]
        assert np.array_equal(y, sent.answer), "the reply is another request's"


def converse(server, factors, seed):
    rng = random.Random(seed)
    with ThreadPoolExecutor(1) as sender, Wire(server) as wire:
        wire.socket.settimeout(20)
        wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for rounds_left in reversed(range(rng.randint(1, 8))):
            batch = [message(factors, rng)]
            while not batch[-1].closes and rng.random() < 0.5:
                batch.append(message(factors, rng))
            datas = [each.data for each in batch]
            if spoiled := not (rounds_left or batch[-1].closes) and rng.random() < 0.6:
                datas.append(mutated(message(factors, rng).data[:2000], rng))
            sending = sender.submit(send, wire, datas, random.Random(rng.random()))
            try:
                for sent in batch:
                    expect(wire, sent)
            except ConnectionResetError:
                # Closing on unread bytes resets the connection, which takes replies with it.
                if spoiled or batch[-1].closes:
                    return
                raise
            sending.result()
            if batch[-1].closes:
                break
        with suppress(ConnectionResetError):
            with suppress(OSError):
                wire.socket.shutdown(socket.SHUT_WR)
            rest = wire.reader.read()
            assert spoiled or not rest, "a reply came to no request"
            assert not re.search(rb"HTTP/1.1 500", rest), rest
            assert_tells_no_path(rest.decode("latin-1"))


def test_every_request_gets_its_own_reply(server, factors):
    def attempt(seed):
        try:
            converse(server, factors, seed)
        except Exception as error:
            return f"seed {seed}: {error!r:.150}"
        return None

    api = server.api_process()
    with ThreadPoolExecutor(8) as pool:
        failures = list(filter(None, pool.map(attempt, seeds(300))))
    assert not failures, "\n".join([f"{len(failures)} failed", *failures[:20]])
    assert server.api_process() == api
