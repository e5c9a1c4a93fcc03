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

RATE_GOAL, START_GOAL_SECONDS, FOLLOW_GOAL_SECONDS = 0.97, 3, 2
_REPLICA = {"TENSORKILN_NO_COMPILE": "true"}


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
                samples |= alternate({"delete": partial(_follow, shared, store)}, plan.rounds)
                shared.upload(MINILM.name, MINILM.path.read_bytes())
        samples |= alternate({"new replica": partial(_first_answer, store)}, plan.rounds)

    own, far = (medians(samples[name])["rate"] for name in contenders)
    start, follow = medians(samples["new replica"]), medians(samples["delete"])["seconds"]
    rows = [
        ["tiny MLP on SQLite and a folder, requests/s", figure(own), ""],
        ["tiny MLP on PostgreSQL and S3, requests/s", figure(far), ""],
        ["the second ÷ the first", figure(far / own), at_least(far / own, RATE_GOAL)],
        [
            "a delete reaches another replica, s",
            figure(follow),
            at_most(follow, FOLLOW_GOAL_SECONDS),
        ],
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


def _follow(writer: kiln.Kiln, store: dict[str, str]) -> Sample:
    """New defaults and aliases travel the same way, but add the time to load an engine."""
    writer.upload("doomed", MLP.path.read_bytes(), cached=True)
    with kiln.start(store | _REPLICA) as reader:
        request = oip.encode(reader.server.url, "doomed", MLP.feed(), "JSON")
        request.send().raise_for_status()
        start = time.perf_counter()
        oip.http.delete(f"{writer.server.url}/v2/models/doomed").raise_for_status()
        while request.send().is_success:
            if time.perf_counter() - start > 10 * FOLLOW_GOAL_SECONDS:
                raise BenchmarkError("a replica goes on serving a model that was deleted")
        return {"seconds": time.perf_counter() - start}


def _first_answer(store: dict[str, str]) -> Sample:
    """The data folder is empty, so the engine has to be downloaded."""
    feed, _ = MINILM.cases[0]
    start = time.perf_counter()
    with kiln.start(store | _REPLICA) as replica:
        ready = time.perf_counter()
        oip.encode(replica.server.url, MINILM.name, feed, "binary").send().raise_for_status()
        answered = time.perf_counter()
        oip.check(replica.server.url, MINILM, "binary")
    return {"ready_s": ready - start, "answer_s": answered - start}
