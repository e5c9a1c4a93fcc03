"""Real models: how much of the runtime's speed survives HTTP, and what a tolerance adds to it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import bare, kiln, oip
from benchmarks.machine import CORES
from benchmarks.models import Model
from benchmarks.report import LOAD_COLUMNS, Table, at_least, at_most, figure, load_cells
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan

GOALS = {"binary": 0.97, "JSON": 0.92}
TOLERANCE_GOALS = {"minilm": {0.03: 1.88}, "resnet50": {0.03: 1.88, 0.2: 3.3}}
LATENCY_GOAL = 1.1
SAMPLES = 64
# A quicker engine needs more callers to fill its batches.
TUNED_CONNECTIONS = 24
# A tolerance is measured on samples. So many times over it, another input shows a fault.
FAULT = 3


def throughput(model: Model, plan: Plan) -> Table:
    # wrk does not count the batches in flight when it stops; longer turns keep that loss small.
    seconds = 2 * plan.seconds
    loop = bare.best(model)
    baseline = f"bare ONNX Runtime ({loop})"
    contenders: dict[str, Callable[[], Sample]] = {baseline: partial(loop.measure, seconds)}
    goals: dict[str, float] = {}
    with kiln.start() as ours:
        with ours.server.turn():
            ours.upload(model.name, model.path.read_bytes())
            tuned = {_tune(ours, model, t): goal for t, goal in TOLERANCE_GOALS[model.name].items()}
            ours.tree.settle()
        for server in [ours.server, *(remote for remote in plan.remotes if remote.serves(model))]:
            for encoding in server.encodings:
                turn = partial(server.measure, model, encoding, model.connections, seconds)
                contenders[f"{server.name}, {encoding}"] = turn
        goals |= {f"{kiln.NAME}, {encoding}": goal for encoding, goal in GOALS.items()}
        connections = max(model.connections, TUNED_CONNECTIONS)
        for (label, version), goal in tuned.items():
            turn = partial(ours.server.measure, version, "binary", connections, seconds)
            contenders[label], goals[label] = turn, goal
        samples = alternate(contenders, plan.rounds)

    rows = []
    for name, own in samples.items():
        ratio = medians(own)["rate"] / medians(samples[baseline])["rate"]
        rows.append([name, *load_cells(own), figure(ratio), at_least(ratio, goals.get(name))])
    title = f"{model.name}, one row a request, {model.connections} connections"
    return Table(title, ["server", *LOAD_COLUMNS, "÷ bare loop", "goal"], rows, samples)


def _tune(ours: kiln.Kiln, model: Model, tolerance: float) -> tuple[str, Model]:
    """The load's own inputs are not among the samples."""
    name = f"{model.name}-{tolerance}"
    samples = model.inputs(np.random.default_rng(1000), SAMPLES)
    status = ours.tune(name, model.path, samples, tolerance=tolerance)
    (chosen,) = (each for each in status["report"]["candidates"] if each["chosen"])
    agreement = "" if chosen["agreement"] is None else f", top-1 {chosen['agreement']:.0%}"
    errors = _errors_on_new_inputs(ours, name, model)
    about = (
        f"{chosen['name']}, ready in {status['seconds']:.0f} s; error {chosen['error']:.2g}"
        f"{agreement}; on {len(errors)} new inputs median {np.median(errors):.2g}, "
        f"worst {max(errors):.2g}, {sum(error > tolerance for error in errors)} over"
    )
    return f"{kiln.NAME}, tolerance={tolerance} ({about})", replace(
        model, name=name, tolerance=FAULT * tolerance, build=model.path.read_bytes
    )


def _errors_on_new_inputs(ours: kiln.Kiln, name: str, model: Model) -> list[float]:
    session, errors = model.session(CORES), []
    for feed in (model.feed(seed=seed) for seed in range(SAMPLES)):
        (a,) = oip.decode(oip.encode(ours.server.url, name, feed, "binary").send()).values()
        (b,) = session.run(None, feed)
        peak = np.abs(a - b).max() / np.abs([a, b]).max()
        errors.append(float(max(peak, np.linalg.norm(a - b) / np.linalg.norm(b))))
    return errors


def latency(models: list[Model], plan: Plan) -> Table:
    rows = []
    with kiln.start() as ours:
        for model in models:
            with ours.server.turn():
                ours.upload(model.name, model.path.read_bytes())
                ours.tree.settle()
            contenders = {
                "bare": partial(bare.latency, model, plan.seconds),
                "served": partial(ours.server.measure, model, "binary", 1, plan.seconds),
            }
            samples = alternate(contenders, plan.rounds)
            alone, served = (medians(samples[name])["p50_ms"] for name in contenders)
            figures = map(figure, (alone, served, served / alone))
            rows.append([model.name, *figures, at_most(served / alone, LATENCY_GOAL)])
    columns = ["model", "bare, all cores, ms", "served, ms", "served ÷ bare", "goal"]
    return Table("One request at a time, binary, median", columns, rows)
