"""One item at a time on a GPU, against eager PyTorch; and the rate under load."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import kiln, oip, wrk
from benchmarks.machine import BenchmarkError
from benchmarks.models import Tensors
from benchmarks.originals import CASES
from benchmarks.report import Table, at_least, figure
from benchmarks.suites import Plan

GOALS = {"resnet50": 3.6, "bert-base": 3.2}
TOLERANCE = 0.03
CONNECTIONS = 64
# Time for the graphs of larger batches to be captured.
SETTLING_SECONDS = 8
COLUMNS = ["model", "precision", "error", "ready s", "eager ms", "engine ms", "HTTP ms"]


@dataclass(frozen=True)
class Served:
    name: str
    cases: list[tuple[Tensors, Tensors]]
    tolerance: float | None

    def feed(self) -> Tensors:
        return self.cases[0][0]


def compare(plan: Plan) -> Table:
    rows, about = [], ""
    with kiln.start() as ours:
        for name, goal in GOALS.items():
            with TemporaryDirectory() as folder:
                eager, about = _eager(name, folder)
                samples = dict(np.load(Path(folder, CASES)))
                answers = samples.pop("y")
                cases = [
                    ({key: array[[i]] for key, array in samples.items()}, {"y": answers[[i]]})
                    for i in range(4)
                ]
                for tolerance in (None, TOLERANCE):
                    options = {"device": "cuda"} | ({"tolerance": tolerance} if tolerance else {})
                    status = ours.tune(name, Path(folder, "model.onnx"), samples, **options)
                    engine, latency, rate = _measure(ours, Served(name, cases, tolerance), plan)
                    error = status["report"]["verification"]["error"]
                    times = (status["seconds"], eager * 1e3, engine * 1e3, latency, eager / engine)
                    row = [name, status["engine"]["precision"], f"{error:.1g}", *map(figure, times)]
                    rows.append([*row, at_least(eager / engine, tolerance and goal), figure(rate)])
                    oip.http.delete(f"{ours.server.url}/v2/models/{name}").raise_for_status()
    columns = [*COLUMNS, "eager ÷ engine", "goal", f"requests/s, {CONNECTIONS} connections"]
    return Table(f"One row a request, on {about}", columns, rows)


def _eager(name: str, folder: str) -> tuple[float, str]:
    command = [sys.executable, "-m", "benchmarks.originals.eager", name, folder]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise BenchmarkError(f"{name} in PyTorch: {run.stderr[-2000:]}")
    seconds, gpu, torch = run.stdout.splitlines()[-1].split("|")
    return float(seconds), f"{gpu}, against torch {torch}"


def _measure(ours: kiln.Kiln, model: Served, plan: Plan) -> tuple[float, float, float]:
    """The engine's mean seconds by the server's statistics, the median ms over HTTP, the rate."""
    url = ours.server.url
    request = oip.encode(url, model.name, model.feed(), "binary")
    wrk.load(request, CONNECTIONS, seconds=1)
    time.sleep(SETTLING_SECONDS)
    oip.check(url, model, "binary")
    rate = wrk.load(request, CONNECTIONS, plan.seconds)["rate"]
    oip.check(url, model, "binary")
    before = _compute(url, model.name)
    latency = wrk.load(request, 1, plan.seconds)["p50_ms"]
    runs, nanoseconds = np.subtract(_compute(url, model.name), before)
    return nanoseconds / runs / 1e9, latency, rate


def _compute(url: str, name: str) -> tuple[int, int]:
    (statistics,) = oip.http.get(f"{url}/v2/models/{name}/stats").json()["model_stats"]
    spent = statistics["inference_stats"]["compute_infer"]
    return spent["count"], spent["ns"]
