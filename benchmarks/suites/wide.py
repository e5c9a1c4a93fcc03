"""The tiny model beyond its best case: other crowds and requests, many models, two workers."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import onnx
import orjson
from onnx import numpy_helper

from benchmarks import kiln, oip, wrk
from benchmarks.models import MLP
from benchmarks.report import LOAD_COLUMNS, Table, at_most, figure, load_cells
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan
from tensorkiln.serving import counters

CONNECTIONS = (1, 8, 64, 256, 1000)
MODELS = 100
COUNTING_GOAL_PERCENT = 5


def sweep(plan: Plan) -> Table:
    with kiln.start() as ours, kiln.start({"TENSORKILN_WORKERS": "2"}) as pair:
        names = [f"{MLP.name}{number}" for number in range(MODELS)]
        for number, name in enumerate(names):
            ours.upload(name, _variant(number))
        for server in (ours, pair):
            server.upload(MLP.name, MLP.path.read_bytes())
            server.tree.settle()
        json, binary = (
            oip.encode(ours.server.url, MLP.name, MLP.feed(), e) for e in ("JSON", "binary")
        )
        # A timeout keeps a request off the express.
        timed = orjson.dumps(orjson.loads(json.body) | {"parameters": {"timeout": 30_000_000}})
        turn = partial(_turn, ours, max(1, plan.seconds // 3))
        crowd = MLP.connections
        contenders = {
            **{f"connections: {count:,}": partial(turn, json, count) for count in CONNECTIONS},
            "binary tensors": partial(turn, binary, crowd),
            "with X-Request-Id": partial(turn, replace(json, headers={"X-Request-Id": "1"}), crowd),
            "with a timeout": partial(turn, replace(json, body=timed), crowd),
            f"{MODELS} models in turn": partial(
                turn, json, crowd, [f"/v2/models/{name}/infer" for name in names]
            ),
            "--workers 2": partial(
                _turn,
                pair,
                max(1, plan.seconds // 3),
                oip.encode(pair.server.url, MLP.name, MLP.feed(), "JSON"),
                crowd,
            ),
        }
        samples = alternate(contenders, plan.rounds)
    rows = []
    counting_us = _counting_us()
    for name, own in samples.items():
        middle = medians(own)
        # The express counts once a run. Other requests count for themselves.
        times = 1 if name == "with a timeout" else 1 / middle["batch"]
        share = 100 * counting_us * times / middle["cpu_us"]
        figures = map(figure, (middle["cpu_us"], middle["batch"], share))
        goal = at_most(share, COUNTING_GOAL_PERCENT if name == f"connections: {crowd}" else None)
        rows.append([name, *load_cells(own), *figures, goal])
    columns = ["load", *LOAD_COLUMNS, "CPU µs a request", "batch", "metrics, % of CPU", "goal"]
    return Table(f"Tiny MLP, JSON and {crowd} connections unless stated", columns, rows, samples)


def _turn(
    ours: kiln.Kiln, seconds: int, request: oip.Request, connections: int, paths: Sequence[str] = ()
) -> Sample:
    wrk.load(request, connections, 1, paths)  # Warms caches and arenas.
    sample = ours.cost(partial(wrk.load, request, connections, seconds, paths))
    oip.check(ours.server.url, MLP, "JSON")
    return sample


def _counting_us(times: int = 100_000) -> float:
    """Metrics cannot be switched off, so this times all that is done for them in one run."""
    tally = counters.Counters(*counters.boards(1)).tally((MLP.name, 1))
    start, now = time.process_time(), time.monotonic
    for _ in range(times):
        tally.served(1, 1, now(), now(), now(), now(), now())
        tally.batch(1)
    return 1e6 * (time.process_time() - start) / times


def _variant(number: int) -> bytes:
    """With weights of its own, since equal uploads would share an engine."""
    model = onnx.load(MLP.path)
    first = model.graph.initializer[0]
    first.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(first) * (2 + number), first.name))
    return bytes(model.SerializeToString())
