"""What a native crash costs, and an engine that has to be loaded again."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from statistics import median

import httpx
import numpy as np
import onnx

from benchmarks import kiln, networks
from benchmarks.machine import BenchmarkError
from benchmarks.oip import http
from benchmarks.report import Table, figure
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan

DIVIDE = """<ir_version: 10, opset_import: ["" : 21]>
g (int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }"""
WIDTH = 4096
REPEATS = 40


def costs(plan: Plan) -> Table:
    samples = alternate({kiln.NAME: lambda: _crash() | _turns()}, plan.rounds)
    rows = [[label, figure(value)] for label, value in medians(samples[kiln.NAME]).items()]
    return Table("Faults", ["measure", "ms"], rows, samples)


def _crash() -> Sample:
    with kiln.start() as ours:
        ours.upload("divide", onnx.parser.parse_model(DIVIDE).SerializeToString())

        def divide(a: int, b: int, status: int) -> None:
            inputs = [_tensor(name, "INT64", np.array([n])) for name, n in (("a", a), ("b", b))]
            _ask(ours, "divide", inputs, status)

        def crash_and_recover() -> None:
            with suppress(httpx.TransportError):
                fatal()
            sound()

        sound, fatal = partial(divide, 6, 3, 200), partial(divide, -(2**63), -1, 400)
        return {
            "a request to a tiny model": _milliseconds(sound),
            "from a native crash to the next answer": _milliseconds(crash_and_recover, 1),
            "a request to that model, now confined": _milliseconds(sound),
            "a request that crashes its child": _milliseconds(fatal),
        }


def _turns() -> Sample:
    with kiln.start({"TENSORKILN_MEMORY_BUDGET": "1"}) as ours:
        for seed in range(2):
            weights = np.random.default_rng(seed).standard_normal((WIDTH, WIDTH), np.float32)
            network = networks.Network({"w": weights})
            network.add("MatMul", "x", "w")
            ours.upload(f"wide-{seed}", network.serialize("wide", [WIDTH], WIDTH))
        inputs, names = [_tensor("x", "FP32", np.ones((1, WIDTH)))], cycle(["wide-0", "wide-1"])
        return {
            "a request to a loaded model of 64 MiB": _milliseconds(
                lambda: _ask(ours, "wide-1", inputs, 200)
            ),
            "the same, where it waits its turn and is loaded again": _milliseconds(
                lambda: _ask(ours, next(names), inputs, 200)
            ),
        }


def _tensor(name: str, datatype: str, array: np.ndarray) -> dict[str, object]:
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.tolist()}


def _ask(ours: kiln.Kiln, name: str, inputs: list[dict[str, object]], status: int) -> None:
    response = http.post(f"{ours.server.url}/v2/models/{name}/infer", json={"inputs": inputs})
    if response.status_code != status:
        raise BenchmarkError(f"{name}: {response.status_code} {response.text[:200]}")


def _milliseconds(action: Callable[[], None], repeats: int = REPEATS) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        return 1000 * (time.perf_counter() - start)

    return median(once() for _ in range(repeats))
