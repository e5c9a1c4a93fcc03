"""`make soak`: checks on a real server that memory comes back, and stays flat under mixed use."""

import argparse
import itertools
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper

from tests.networks import assert_close, floats, model, reference
from tests.server import Server
from tests.strain import ENDLESS, FILL, FOREVER, dropped_mid_run, meanwhile, wide

ALLOWED_GROWTH = 0.1
# Freed memory goes back to the system within this time.
SETTLE_SECONDS = 2
_seeds = itertools.count()


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int
    maps: int

    @classmethod
    def of(cls, api):
        """Mapped files are left out: which weights are loaded changes from moment to moment."""
        memory = api.memory_info()
        private = round((memory.rss - memory.shared) / (1 << 20), 1)
        return cls(private, api.num_threads(), api.num_fds(), len(api.memory_maps(grouped=False)))


def small():
    """A model that no other is like, with inputs and their answer."""
    weights = floats(32, 32, seed=next(_seeds))
    proto = model("(float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=weights)
    x = floats(2, 32)
    return proto, {"x": x}, {"y": x @ weights}


def upload_infer_delete(server):
    proto, inputs, answer = small()
    served = server.serve(proto)
    assert_close(served.infer(inputs), answer)
    server.http.delete(served.path).raise_for_status()


def settled(api):
    time.sleep(SETTLE_SECONDS)
    return Usage.of(api)


def is_flat(label, before, after):
    print(f"{label}\n  before: {before}\n  after:  {after}", flush=True)
    return (
        after.mebibytes <= before.mebibytes * (1 + ALLOWED_GROWTH)
        # Thread pools fill up as they are needed, which takes a few of each.
        and after.descriptors <= before.descriptors + 16
        and after.threads <= before.threads + 16
    )


def rounds(server, api, count):
    for _ in range(5):
        upload_infer_delete(server)
    before = settled(api)
    for _ in range(count):
        upload_infer_delete(server)
    return is_flat(f"{count} rounds of upload, infer and delete", before, settled(api))


def crowd(server, api, count):
    """Passes if every model answers rightly. What they take is only reported."""
    before = settled(api)
    models = [(server.serve(proto), *case) for proto, *case in (small() for _ in range(count))]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda each: assert_close(each[0].infer(each[1]), each[2]), 2 * models))
    print(f"{count} small models\n  before: {before}\n  served: {settled(api)}", flush=True)
    for served, *_ in models:
        server.http.delete(served.path).raise_for_status()
    print(f"  deleted: {settled(api)}", flush=True)
    return True


def soak(server, api, minutes):
    """Ever new shapes, turns under the budget, refusals, cancels, uploads and deletes."""
    random = np.random.default_rng(0)
    protos = [wide(seed, 24) for seed in range(3)]
    row = {"x": floats(1, 1024)}
    large = itertools.cycle([(server.serve(proto), reference(proto, row)) for proto in protos])
    fill, endless = server.serve(FILL), server.serve(ENDLESS)
    proto, _, _ = small()
    steady, weights = server.serve(proto), numpy_helper.to_array(proto.graph.initializer[0])

    def traffic():
        x = floats(int(random.integers(1, 500)), 32)
        assert_close(steady.infer({"x": x}, binary=len(x) % 2 == 0), {"y": x @ weights})
        assert steady.post({"x": x[:, :5]}).status_code == 400

    samples, end = [], time.monotonic() + 60 * minutes
    with meanwhile(traffic):
        while time.monotonic() < end or len(samples) < 8:
            served, answer = next(large)
            assert_close(served.infer(row), answer)
            assert fill.post({"n": [1 << 40]}).status_code == 400
            dropped_mid_run(server, endless, FOREVER, api)
            upload_infer_delete(server)
            samples.append(Usage.of(api))
    # The first quarter is for caches and pools to fill.
    quarter = len(samples) // 4
    second, last = (
        Usage(*map(median, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    return is_flat(f"{minutes:g} minutes of mixed use: second and last quarter", second, last)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Zero leaves a part out.")
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--models", type=int, default=0, help="serve this many at once, as 1000")
    parser.add_argument("--minutes", type=float, default=15)
    flags = parser.parse_args()
    parts = [
        (rounds, flags.rounds, ()),
        (crowd, flags.models, ()),
        (soak, flags.minutes, ("--memory-budget=128MiB",)),
    ]
    for part, amount, options in parts:
        if not amount:
            continue
        with tempfile.TemporaryDirectory() as folder:
            server = Server(Path(folder), *options)
            try:
                passed = part(server, server.api_process(), amount)
            finally:
                server.stop()
            assert "Traceback" not in server.log, server.log
        if not passed:
            sys.exit("that is a leak")


if __name__ == "__main__":
    main()
