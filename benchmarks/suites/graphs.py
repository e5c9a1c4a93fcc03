"""How long a graph takes to arrive when no cache has it."""

import time

from benchmarks import kiln, networks, oip
from benchmarks.models import MINILM
from benchmarks.report import Table, at_most, figure
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan

GOALS = {"json": 1, "svg": 5, "png": 5}


def times(plan: Plan) -> Table:
    samples = alternate({kiln.NAME: _first_views}, plan.rounds)
    rows = [
        [view, figure(seconds), at_most(seconds, GOALS[view.split()[-1]])]
        for view, seconds in medians(samples[kiln.NAME]).items()
    ]
    return Table("Source graphs", ["view", "seconds", "goal"], rows, samples)


def _first_views() -> Sample:
    models = {"MiniLM": MINILM.path.read_bytes(), "10,000 nodes": networks.deep(10_000)}
    sample = {}
    with kiln.start() as ours:
        for label, content in models.items():
            ours.upload("viewed", content)
            for form in GOALS:
                ours.tree.settle()
                url = f"{ours.server.url}/v2/models/viewed/graph?stage=source&format={form}"
                start = time.perf_counter()
                oip.http.get(url).raise_for_status()
                sample[f"{label}, {form}"] = time.perf_counter() - start
    return sample
