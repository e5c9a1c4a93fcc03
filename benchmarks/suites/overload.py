"""What is left for others while one client asks for far too much."""

import math
import re
import resource
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import h2load, kiln, oip, rpc, wrk
from benchmarks.machine import CORES, BenchmarkError
from benchmarks.models import MLP
from benchmarks.probes import probing
from benchmarks.process import HOST, free_port
from benchmarks.report import Table, at_least, at_most, figure
from benchmarks.rounds import Sample, alternate, medians, progress
from benchmarks.suites import Plan

FACTOR = 5
USEFUL_GOAL = 0.9
HEALTH_GOAL_MS = 100
# The default --max-wait is 10 s of work, which takes 2.5 s to pile up.
FILLING_SECONDS = 4
_BURST_SECONDS, _CHANNELS, _PLENTY = 0.02, 16, 10**6
# Slow enough that making the load takes little of the cores that it shares with the server.
_SIDE = 1024
_GRAPHS = {
    "slow": """(float[1, 1] x) => (float[1, 1] y) {
        a = Mul(x, w)
        b = MatMul(a, w)
        c = MatMul(b, a)
        y = ReduceMean(c)
    }""",
    "sum": "(float[N] x) => (float[1] y) { y = ReduceSum(x) }",
    "range": "(float x) => (float[N] y) { y = Range(zero, x, one) }",
    "endless": """(int64 x) => (float y) {
        y = Loop (x, "", one) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c)
            w = Neg(v)
        }>
    }""",
}


def endure(plan: Plan) -> Table:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    grpc_port = free_port()
    with kiln.start({"TENSORKILN_GRPC_PORT": str(grpc_port)}) as ours:
        url = ours.server.url
        ours.upload(MLP.name, MLP.path.read_bytes())
        for name, graph in _GRAPHS.items():
            ours.upload(name, _model(graph))
        ours.tree.settle()
        one = {"x": np.ones((1, 1), np.float32)}
        slow = oip.encode(url, "slow", one, "JSON")
        lanes = {
            "the fast lane": slow,
            "FastAPI": replace(slow, url=f"{slow.url}?general"),
            "gRPC": rpc.framed(f"{HOST}:{grpc_port}", rpc.encode("slow", one, "raw")),
        }
        tiny = oip.encode(url, MLP.name, MLP.feed(), "JSON")
        # Each number takes 10.6 bytes.
        numbers = np.random.default_rng(0).random(19_000_000, np.float32)
        large_in = oip.encode(url, "sum", {"x": numbers}, "JSON")
        large_out = oip.encode(url, "range", {"x": np.array(12.5e6, np.float32)}, "JSON")
        endless = oip.encode(url, "endless", {"x": np.array(2**60)}, "JSON")

        loads: dict[str, Callable[[], str]] = {
            **{
                f"{FACTOR} times a slow model's capacity, {lane}": partial(_flood, ours, each, plan)
                for lane, each in lanes.items()
            },
            "1,000 connections to the same tiny model": lambda: (
                f"{figure(wrk.load(tiny, 1000, plan.seconds)['rate'])} requests/s"
            ),
            "endless loops on every core": lambda: _hold(endless, 4 * CORES, plan.seconds),
            f"a JSON body of {len(large_in.body) / 1e6:.0f} MB": lambda: _timed(large_in),
            "an output of 50 MB, as JSON": lambda: _timed(large_out),
        }
        rows, samples = [], {}
        for name, load in loads.items():
            with (
                probing(f"{url}/v2/health/live") as health,
                probing(tiny.url, tiny) as neighbour,
            ):
                result = load()
            oip.check(url, MLP, "JSON")
            samples[name] = [{"health_ms": max(health), "neighbour_ms": max(neighbour)}]
            goal = at_most(max(health), HEALTH_GOAL_MS)
            rows.append([name, result, figure(max(neighbour)), figure(max(health)), goal])
            progress(f"  {', '.join(rows[-1])}")
            ours.tree.settle()
    columns = ["load", "result", "tiny model, worst ms", "health, worst ms", "goal"]
    return Table("Overload", columns, rows, samples)


def _flood(ours: kiln.Kiln, request: oip.Request, plan: Plan) -> str:
    """The peak is measured in turns with it, since the probes take their part from both."""
    grpc = request.url.endswith(rpc.METHOD)
    protocol = [] if grpc else ["--h1"]

    def rates(options: list[str], filling: float) -> Sample:
        with h2load.running(request, *protocol, *options):
            time.sleep(filling)
            before, start = _outcomes(ours), time.perf_counter()
            time.sleep(plan.seconds)
            counts, seconds = _outcomes(ours) - before, time.perf_counter() - start
        ours.tree.settle()
        if counts.keys() - {"success", "overloaded"}:
            raise BenchmarkError(f"{request.url}: expected answers and refusals, got {counts}")
        return {name: counts[name] / seconds for name in ("success", "overloaded")}

    def peak() -> Sample:
        return rates([f"-c{4 * CORES}", f"-n{_PLENTY}"], 1)

    rate = FACTOR * peak()["success"]
    if grpc:
        flood = [f"-c{_CHANNELS}", "-m256", f"-n{_PLENTY}", f"--rps={rate / _CHANNELS}"]
    else:
        # Each request on a connection of its own, as from clients that know nothing of each other.
        burst = math.ceil(rate * _BURST_SECONDS)
        period = f"--rate-period={int(1000 * burst / rate)}ms"
        flood = [f"-c{_PLENTY}", f"-n{_PLENTY}", f"-r{burst}", period]
    turns = {"peak": peak, "flood": partial(rates, flood, FILLING_SECONDS)}
    best, flooded = map(medians, alternate(turns, plan.rounds).values())
    useful = flooded["success"] / best["success"]
    return (
        f"{figure(flooded['success'])} answers/s and {figure(flooded['overloaded'])} refusals/s; "
        f"{figure(useful)} of the peak, {at_least(useful, USEFUL_GOAL)}"
    )


def _outcomes(ours: kiln.Kiln) -> Counter[str]:
    text = oip.http.get(f"{ours.server.url}/metrics").text
    counts = re.findall(r'requests_total{model="slow".*outcome="(\w+)"} (\d+)', text)
    return Counter({outcome: int(count) for outcome, count in counts})


def _hold(request: oip.Request, count: int, seconds: int) -> str:
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(oip.begin(request).close)
        time.sleep(seconds)
    return f"{count} requests, then dropped"


def _timed(request: oip.Request) -> str:
    start = time.perf_counter()
    oip.exchange(request)
    return f"answered in {figure(time.perf_counter() - start)} s"


def _model(graph: str) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]>\ng {graph}')
    weights = {
        "w": np.random.default_rng(0).random((_SIDE, _SIDE), np.float32),
        "zero": np.array(0, np.float32),
        "one": np.array(1, np.float32),
    }
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in weights.items() if name in used
    )
    return bytes(model.SerializeToString())
