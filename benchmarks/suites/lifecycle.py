"""What tensorkiln costs outside inference: time to ready, memory, idle CPU and lost throughput."""

import sqlite3
import time
from contextlib import closing
from io import BytesIO
from statistics import median

from benchmarks import kiln, networks, oip, wrk
from benchmarks.machine import BenchmarkError
from benchmarks.models import MINILM, MLP, Model
from benchmarks.report import Table, at_least, at_most, figure
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan

MB = 1e6
SMALL_UPLOADS = 3
FIGURES: dict[str, tuple[str, float | None]] = {
    "small_s": ("small file, upload to ready, s", 0.5),
    "small_burst_s": ("the same, straight after another upload, s", None),
    "minilm_s": ("MiniLM, upload to ready, s", 15),
    "hit_s": ("MiniLM under a new name (a cache hit), s", None),
    "hit_share": ("cache hit ÷ first compile", 0.1),
    "idle_pss_mb": ("API process with no models, PSS, MB", 150),
    # PSS splits a library's pages among all who map it, the benchmark included. RSS does not.
    "idle_rss_mb": ("the same, RSS, MB", None),
    "growth_mb": ("its PSS growth from loading and running MiniLM, MB", None),
    # One copy of the weights gives a little over 1, and a second copy at least 2.
    "copies": ("that growth ÷ MiniLM's file size", 1.5),
    "idle_cpu_percent": ("all processes, idle with models loaded, % of a core", 1),
}
# One is bound by the API process, and the other takes every core.
SERVED = (MLP, MINILM)
KEPT_THROUGHPUT = 0.8


def costs(plan: Plan) -> Table:
    samples = alternate({kiln.NAME: lambda: _one_life(plan.seconds)}, plan.rounds)
    middle = medians(samples[kiln.NAME])
    rows = [
        [label, figure(middle[key]), at_most(middle[key], goal)]
        for key, (label, goal) in FIGURES.items()
    ]
    for model in SERVED:
        kept = middle[f"{model.name}_kept"]
        label = f"{model.name} throughput during a compile ÷ without"
        rows.append([label, figure(kept), at_least(kept, KEPT_THROUGHPUT)])
    return Table("Lifecycle", ["measure", "median", "goal"], rows, samples)


def _one_life(seconds: int) -> Sample:
    """A new server each round, because a model has only one first compile."""
    minilm = MINILM.path.read_bytes()
    with kiln.start() as ours:
        ours.tree.settle()
        idle = ours.api.memory_full_info()

        rested = []
        for seed in range(1, SMALL_UPLOADS + 1):
            ours.tree.settle()
            rested.append(ours.upload(f"rested-{seed}", networks.mlp(seed)))
        seeds = range(SMALL_UPLOADS + 1, 2 * SMALL_UPLOADS + 1)
        burst = [ours.upload(f"burst-{seed}", networks.mlp(seed)) for seed in seeds]

        ours.tree.settle()
        before = ours.api.memory_full_info().pss
        first = ours.upload(MINILM.name, minilm)
        for _ in range(10):  # Concurrent requests, so that every slot of the engine has run.
            oip.check(ours.server.url, MINILM, "binary")
        ours.tree.settle()
        growth = ours.api.memory_full_info().pss - before

        hit = ours.upload("minilm-again", minilm, cached=True)
        _wait_out_tuning(ours)
        return {
            "small_s": median(rested),
            "small_burst_s": median(burst),
            "minilm_s": first,
            "hit_s": hit,
            "hit_share": hit / first,
            "idle_pss_mb": idle.pss / MB,
            "idle_rss_mb": idle.rss / MB,
            "growth_mb": growth / MB,
            "copies": growth / len(minilm),
            "idle_cpu_percent": 100 * ours.tree.cpu_share(seconds),
        } | _kept_during_a_compile(ours, minilm, seconds)


def _wait_out_tuning(ours: kiln.Kiln) -> None:
    """The search for a quicker engine starts some seconds after an upload, and is not idleness."""
    deadline = time.monotonic() + 600
    with closing(sqlite3.connect(ours.data / "catalog.sqlite")) as catalog:
        while catalog.execute("SELECT 1 FROM jobs WHERE NOT postponed").fetchall():
            if time.monotonic() > deadline:
                raise BenchmarkError("the tuning in the background does not end")
            time.sleep(0.5)
    ours.tree.settle()


def _kept_during_a_compile(ours: kiln.Kiln, minilm: bytes, seconds: int) -> Sample:
    url = ours.server.url
    ours.upload(MLP.name, MLP.path.read_bytes())

    def rate(model: Model) -> float:
        request = oip.encode(url, model.name, model.cases[0][0], "binary")
        return wrk.load(request, model.connections, seconds)["rate"]

    _wait_out_tuning(ours)
    alone = [rate(model) for model in SERVED]
    # Enough to outlast the loads. Each has a doc string of its own, so that none is a cache hit.
    for index in range(seconds + 1):
        variant = BytesIO(minilm + b"\x32\x03%03d" % index)
        oip.http.post(f"{url}/v2/models/busy?device=cpu", content=variant).raise_for_status()
    kept = {f"{m.name}_kept": rate(m) / before for m, before in zip(SERVED, alone, strict=True)}
    status = oip.http.get(f"{url}/v2/models/busy/status").raise_for_status().json()
    if status["state"] not in ("queued", "compiling"):
        raise BenchmarkError("the compiles ended before the load did")
    return kept
