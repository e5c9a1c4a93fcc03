"""The gRPC port, under all that HTTP/2 allows a client to do, and then under what it does not."""

import random
import socket
from contextlib import suppress

import numpy as np
import pytest
from h2.exceptions import StreamClosedError
from h2.settings import SettingCodes

from tensorkiln.api.rpc.http2 import frames
from tests.fuzz import assert_tells_no_path, mutated, seeds
from tests.networks import floats, model
from tests.rpc import Http2, framed, infer_request

SIZES = 1, 5, 4080, 4096, 30_001, 70_000


@pytest.fixture(scope="module")
def echo(server):
    return server.serve(model("(float[N] x) => (float[N] y) { y = Identity(x) }")).name


def send_in_pieces(wire, rng):
    data = wire.h2.data_to_send()
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.choice([0, 0, 1, 5])))
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        wire.socket.sendall(data[start:end])


def send_some(wire, number, data, rng):
    """Returns what is left."""
    for _ in range(rng.choice([1, 1, 40])):
        padding = rng.choice([None, None, None, 0, 200])
        room = min(wire.h2.local_flow_control_window(number), frames.FRAME_BYTES)
        size = min(room - (0 if padding is None else padding + 1), rng.choice([3, 900, room, room]))
        if size <= 0 or not data:
            break
        wire.h2.send_data(number, data[:size], len(data) <= size, padding)
        data = data[size:]
    return data


def answer(wire, number):
    while not wire.replies[number].ended:
        # h2 does not reopen a window that its own change of settings has closed.
        if (window := wire.h2.streams[number].inbound_flow_control_window) <= 0:
            wire.h2.increment_flow_control_window(1000 - window, number)
        wire.flush()
        assert wire.listen()
    return wire.replies[number].y


def test_each_stream_gets_its_own_answer(server, echo):
    for seed in seeds(8):
        rng, asked, unsent = random.Random(seed), {}, {}
        with Http2(server) as wire:
            wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Or h2 takes the answer to its first settings for that to later ones.
            wire.reply(wire.ask(framed(b""), "ServerLive"))
            to_begin = rng.choice([3, 20])
            while to_begin or unsent:
                action = rng.random()
                if to_begin and (action < 0.3 or not unsent):
                    to_begin -= 1
                    x = floats(rng.choice(SIZES), seed=rng.randrange(2**32))
                    tag = {"x-tag": "~" * rng.choice([0, 0, rng.randrange(50), 17_000])}
                    number = wire.begin(headers=tag)
                    asked[number], unsent[number] = x, framed(infer_request(echo, x))
                elif action < 0.33:
                    window = rng.choice([1000, 65_535, 1 << 24])
                    wire.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
                elif action < 0.36 and asked:
                    number = rng.choice([*asked])
                    with suppress(StreamClosedError):
                        wire.h2.reset_stream(number)
                        del asked[number]
                        unsent.pop(number, None)
                elif action < 0.4:
                    wire.h2.ping(rng.randbytes(8))
                    wire.flush()
                    wire.listen()
                else:
                    number = rng.choice([*unsent])
                    if left := send_some(wire, number, unsent.pop(number), rng):
                        unsent[number] = left
                send_in_pieces(wire, rng)
            for number, x in asked.items():
                assert np.array_equal(answer(wire, number), x), seed


def any_frame(rng):
    payload = rng.randbytes(rng.choice([0, 1, 4, 4, 5, 6, 8, 30]))
    flags = rng.choice([0, 1, 4, 5, 8, 9, 32, 45, 255])
    return frames.frame(rng.randrange(11), flags, rng.choice([0, 1, 1, 2, 3, 5]), payload)


def test_broken_frames_end_at_most_their_connection(server, echo):
    good = framed(infer_request(echo, np.float32([2])))
    with Http2(server) as bystander:
        for seed in seeds(150):
            rng = random.Random(seed)
            with Http2(server) as wire:
                preface, pieces = wire.h2.data_to_send(), []
                for method in ("ModelInfer", "ModelStreamInfer"):
                    wire.ask(good, method, end=rng.random() < 0.5)
                    pieces += wire.h2.data_to_send(), any_frame(rng) * rng.choice([0, 1, 2])
                sent = b"".join(pieces)
                wire.socket.sendall(preface + (mutated(sent, rng) if seed % 2 else sent))
                wire.socket.shutdown(socket.SHUT_WR)
                assert_tells_no_path(wire.socket.makefile("rb").read().decode("latin-1"))
            assert bystander.reply(bystander.ask(good)).y == [2], seed
    assert "Traceback" not in server.log
