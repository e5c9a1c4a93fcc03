"""ONNX Runtime in a loop with no server around it: the ceiling for a model on this machine."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import onnxruntime

from benchmarks.machine import CORES
from benchmarks.models import Model
from benchmarks.rounds import Sample, progress

FINALISTS = 3


@dataclass(frozen=True)
class Loop:
    model: Model
    streams: int
    threads: int
    batch: int

    def __str__(self) -> str:
        return f"streams {self.streams}, threads {self.threads}, batch {self.batch}"

    def measure(self, seconds: float) -> Sample:
        feeds = [self.model.feed(self.batch, seed) for seed in range(self.model.feeds)]

        def stream(session: onnxruntime.InferenceSession, seconds: float) -> tuple[int, float]:
            runs, start = 0, time.perf_counter()
            while not runs or time.perf_counter() - start < seconds:
                for feed in feeds:
                    session.run(None, feed)
                runs += len(feeds)
            return runs * self.batch, time.perf_counter() - start

        # Single-threaded streams have no pool to contend for, so they share their weights.
        if self.threads == 1:
            sessions = [self.model.session(1)] * self.streams
        else:
            sessions = [self.model.session(self.threads) for _ in range(self.streams)]
        with ThreadPoolExecutor(self.streams) as pool:
            list(pool.map(stream, sessions, [0.3] * self.streams))  # Warms caches and arenas.
            before = time.process_time()
            streams = list(pool.map(stream, sessions, [seconds] * self.streams))
            cpu = time.process_time() - before
        return {
            "rate": sum(rows / taken for rows, taken in streams),
            "cpu_us": 1e6 * cpu / sum(rows for rows, _ in streams),
        }


def best(model: Model) -> Loop:
    """Tries every way to split the cores, at each batch size that a server could reach."""
    loops = [
        Loop(model, streams, CORES // streams, 2**power)
        for streams in range(1, CORES + 1)
        if CORES % streams == 0
        for power in range(model.connections.bit_length())
    ]

    def rate(loop: Loop, seconds: float) -> float:
        sample = loop.measure(seconds)
        progress(f"  tuning the bare loop, {loop}: rate {sample['rate']:.1f}")
        return sample["rate"]

    # A short trial is noisy, and a weak baseline would flatter the server: the leaders run again.
    leaders = sorted(loops, key=lambda loop: rate(loop, 0.7))[-FINALISTS:]
    return max(leaders, key=lambda loop: rate(loop, 3))


def latency(model: Model, seconds: float) -> Sample:
    """Of one row on all cores."""
    session, feed, runs = model.session(CORES), model.feed(), []
    session.run(None, feed)
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        session.run(None, feed)
        runs.append(time.perf_counter() - start)
    return {"p50_ms": statistics.median(runs) * 1e3}
