"""Seeded fuzzers. The suite runs them briefly, and `make fuzz` at length."""

import os
import sys
import tempfile

import tensorkiln

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
SEED = int(os.environ.get("FUZZ_SEED", 0))

_SERVER_PATHS = (sys.prefix, sys.base_prefix, *tensorkiln.__path__, f"{tempfile.gettempdir()}/")


def seeds(count):
    return range(SEED << 32, (SEED << 32) + count * SCALE)


def assert_tells_no_path(text):
    assert not any(path in text for path in (*_SERVER_PATHS, "site-packages")), text


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        # Headers lie at the front, and a zip's index at the back.
        near = min(len(data), int(rng.expovariate(1 / 60)))
        at = rng.choice([rng.randint(0, len(data)), near, len(data) - near])
        size, other = rng.choice([1, 1, 2, 4, 30]), rng.randint(0, len(data))
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[other : other + size]
            case 3:
                data[at : at + size] = rng.choice([b"\0", b"\xff", b"9", b" ", b"\n"]) * size
            case 4:
                data[at : at + size] = rng.randbytes(size)
            case _:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at:][:1])
    return bytes(data)
