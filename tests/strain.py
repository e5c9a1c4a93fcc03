"""Ways to keep a server busy, and to see what its processes are doing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil

from tests.networks import floats, model
from tests.server import wait_for
from tests.sockets import Wire, infer_bytes

# Counts to n less a million, so that the inputs of the trials at upload make no round at all.
ENDLESS = model(
    """(int64 n) => (int64 y) {
    rounds = Sub(n, spared)
    y = Loop(rounds, yes, zero) <body = f (int64 i, bool go, int64 a) => (bool on, int64 b) {
        on = Identity(go)
        b = Add(a, one)
    }>
}""",
    spared=np.int64(10**6),
    yes=np.array(True),
    zero=np.int64(0),
    one=np.int64(1),
)
FOREVER = {"n": 2**62}
FILL = model("""(int64[1] n) => (float y) {
    ones = ConstantOfShape <value = float[1] {1}> (n)
    y = ReduceMax <keepdims = 0> (ones)
}""")


def wide(seed, mebibytes):
    weights = floats(1024, 256 * mebibytes, seed=seed)
    return model("(float[N, 1024] x) => (float[N, M] y) { y = MatMul(x, w) }", w=weights)


@contextmanager
def meanwhile(check):
    """Repeats the check on another thread, and fails if it ever does."""
    over = threading.Event()

    def repeat():
        check()
        while not over.is_set():
            check()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            over.set()
        repeating.result()


@contextmanager
def until_busy(process):
    """Waits, on the way out, for the process to have taken up what was sent to it."""
    before = process.cpu_times().user
    yield
    wait_for(lambda: process.cpu_times().user > before + 0.2)


def dropped_mid_run(server, served, inputs, runner):
    with Wire(server) as wire, until_busy(runner):
        wire.send(infer_bytes(served, inputs))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
