"""What PostgreSQL and S3 cost: inference beside the embedded store, and a new replica's start."""

import time
from functools import partial

from benchmarks import kiln, oip
from benchmarks.machine import BenchmarkError
from benchmarks.models import MINILM, MLP
from benchmarks.report import Table, at_least, at_most, figure
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan
from tests.backends import Backends, missing

RATE_GOAL, START_GOAL_SECONDS = 0.97, 3


def compare(plan: Plan) -> Table:
    if absent := missing():
        raise BenchmarkError(f"the cluster suite needs {', '.join(absent)}; see .ci/run")
    with Backends() as backends:
        store = backends.new_store()
        with kiln.start() as embedded, kiln.start(store) as shared:
            contenders = {}
            for name, each in {"embedded": embedded, "shared": shared}.items():
                with each.server.turn():
                    each.upload(MLP.name, MLP.path.read_bytes())
                    each.tree.settle()
                # The tiny model, because nothing hides a cost for each request less well.
                load = (MLP, "JSON", MLP.connections, plan.seconds)
                contenders[name] = partial(each.server.measure, *load)
            samples = alternate(contenders, plan.rounds)
            with shared.server.turn():
                shared.upload(MINILM.name, MINILM.path.read_bytes())
        samples |= alternate({"new replica": partial(_first_answer, store)}, plan.rounds)

    own, far = (medians(samples[name])["rate"] for name in contenders)
    start = medians(samples["new replica"])
    rows = [
        ["tiny MLP on SQLite and a folder, requests/s", figure(own), ""],
        ["tiny MLP on PostgreSQL and S3, requests/s", figure(far), ""],
        ["the second ÷ the first", figure(far / own), at_least(far / own, RATE_GOAL)],
        ["new replica, start to ready, s", figure(start["ready_s"]), ""],
        [
            "new replica, start to its first MiniLM answer, s",
            figure(start["answer_s"]),
            at_most(start["answer_s"], START_GOAL_SECONDS),
        ],
    ]
    return Table(
        "PostgreSQL and S3, on the same machine", ["measure", "median", "goal"], rows, samples
    )


def _first_answer(store: dict[str, str]) -> Sample:
    """The data folder is empty, so the engine has to be downloaded."""
    feed, _ = MINILM.cases[0]
    start = time.perf_counter()
    with kiln.start(store | {"TENSORKILN_NO_COMPILE": "true"}) as replica:
        ready = time.perf_counter()
        oip.encode(replica.server.url, MINILM.name, feed, "binary").send().raise_for_status()
        answered = time.perf_counter()
        oip.check(replica.server.url, MINILM, "binary")
    return {"ready_s": ready - start, "answer_s": answered - start}
