"""Time and memory at a usual size and at ten times that: of a model, a graph, a tensor, a fleet."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import psutil

from benchmarks import kiln, networks, oip
from benchmarks.report import Table, at_most, figure
from benchmarks.rounds import Sample, alternate
from benchmarks.suites import Plan

FACTOR = 10
# Room for caches, which favour the small, and for noise.
GOAL = 1.5 * FACTOR
_SAMPLE_SECONDS = 0.02
_REQUESTS = 5

Work = Callable[[], object]


def tenfold(_: Plan) -> Table:
    cases: list[tuple[str, int, Callable[[kiln.Kiln, int], Work]]] = [
        ("MB of weights, upload to ready", 50, partial(_upload, networks.heavy)),
        ("nodes, upload to ready", 5_000, partial(_upload, networks.deep)),
        (f"values in and out, binary, {_REQUESTS} requests", 1_500_000, partial(_ask, "binary")),
        (f"values in and out, JSON, {_REQUESTS} requests", 1_500_000, partial(_ask, "JSON")),
        ("small models, each uploaded and run", 100, _fleet),
    ]
    rows, everything = [], {}
    for label, usual, prepare in cases:
        sizes = usual, FACTOR * usual
        samples = alternate({f"{n:,} {label}": partial(_cost, prepare, n) for n in sizes}, 1)
        [small], [large] = samples.values()
        row = [f"{sizes[0]:,} and {sizes[1]:,} {label}"]
        for key in ("seconds", "mb"):
            ratio = large[key] / small[key]
            row.append(f"{figure(small[key])} and {figure(large[key])}")
            row.append(f"{figure(ratio)}, {at_most(ratio, GOAL)}")
        rows.append(row)
        everything |= samples
    columns = ["size", "seconds", "ratio", "growth of all processes, peak MB", "ratio"]
    return Table("Ten times the size", columns, rows, everything)


def _cost(prepare: Callable[[kiln.Kiln, int], Work], size: int) -> Sample:
    with kiln.start() as ours:
        ours.upload("negate", networks.negate())
        work = prepare(ours, size)
        ours.tree.settle()
        with _watching_memory(ours) as sizes:
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
    return {"seconds": seconds, "mb": (max(sizes) - sizes[0]) / 1e6}


def _upload(build: Callable[[int], bytes], ours: kiln.Kiln, size: int) -> Work:
    return partial(ours.upload, "sized", build(size))


def _ask(encoding: oip.Encoding, ours: kiln.Kiln, values: int) -> Work:
    x = np.random.default_rng(0).random((values // 100, 100), np.float32)
    request = oip.encode(ours.server.url, "negate", {"x": x}, encoding)
    return lambda: [oip.exchange(request) for _ in range(_REQUESTS)]


def _fleet(ours: kiln.Kiln, count: int) -> Work:
    models = {f"mlp-{seed}": networks.mlp(seed) for seed in range(count)}
    row = {"x": np.ones((1, 32), np.float32)}

    def work() -> None:
        for name, content in models.items():
            ours.upload(name, content)
            oip.exchange(oip.encode(ours.server.url, name, row, "JSON"))

    return work


@contextmanager
def _watching_memory(ours: kiln.Kiln) -> Iterator[list[int]]:
    """The private memory of all the server's processes, from before the block until its end."""

    def total() -> int:
        size = 0
        for member in ours.tree.members():
            with suppress(psutil.NoSuchProcess):
                memory = member.memory_info()
                size += memory.rss - memory.shared
        return size

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            sizes.append(total())

    sizes, done = [total()], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
