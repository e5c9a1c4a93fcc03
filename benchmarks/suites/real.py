"""Real models, where the question is how much of the runtime's speed survives HTTP."""

from collections.abc import Callable
from functools import partial

from benchmarks import bare, kiln
from benchmarks.models import Model
from benchmarks.report import LOAD_COLUMNS, Table, at_least, figure, load_cells
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan

GOALS = {f"{kiln.NAME}, binary": 0.93, f"{kiln.NAME}, JSON": 0.88}


def throughput(model: Model, plan: Plan) -> Table:
    # wrk does not count the batches in flight when it stops; longer turns keep that loss small.
    seconds = 2 * plan.seconds
    loop = bare.best(model)
    baseline = f"bare ONNX Runtime ({loop})"
    contenders: dict[str, Callable[[], Sample]] = {baseline: partial(loop.measure, seconds)}
    with kiln.start() as ours:
        with ours.server.turn():
            ours.upload(model.name, model.path.read_bytes())
            ours.tree.settle()
        for server in [ours.server, *(remote for remote in plan.remotes if remote.serves(model))]:
            for encoding in server.encodings:
                turn = partial(server.measure, model, encoding, model.connections, seconds)
                contenders[f"{server.name}, {encoding}"] = turn
        samples = alternate(contenders, plan.rounds)

    rows = []
    for name, own in samples.items():
        ratio = medians(own)["rate"] / medians(samples[baseline])["rate"]
        rows.append([name, *load_cells(own), figure(ratio), at_least(ratio, GOALS.get(name))])
    title = f"{model.name}, one row a request, {model.connections} connections"
    return Table(title, ["server", *LOAD_COLUMNS, "÷ bare loop", "goal"], rows, samples)
