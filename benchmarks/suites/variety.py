"""Models of many kinds, each against its bare loop: where does serving cost the most?"""

from dataclasses import dataclass
from functools import partial

from benchmarks import assorted, bare, kiln, oip, wrk
from benchmarks.machine import CORES
from benchmarks.models import MLP, Model
from benchmarks.report import LOAD_COLUMNS, Table, figure, load_cells
from benchmarks.rounds import Sample, Samples, alternate, medians
from benchmarks.suites import Plan


@dataclass(frozen=True)
class Work:
    label: str
    model: Model
    encoding: oip.Encoding
    workers: int = 1


WORKS = [
    Work("forest of 100 trees", assorted.FOREST, "JSON"),
    Work("ViT-Tiny/16", assorted.VIT, "binary"),
    Work("LSTM, 2 layers, 64 steps", assorted.LSTM, "binary"),
    Work("MiniLM, 16 lengths from 8 to 128", assorted.MIXED_TEXT, "JSON"),
    Work("50 MB output", assorted.LARGE, "binary"),
    Work("TF-IDF of 20 words", assorted.WORDS, "JSON"),
    Work("tiny MLP, --workers 2", MLP, "JSON", workers=2),
]


def compare(plan: Plan) -> Table:
    rows: list[list[str]] = []
    samples: Samples = {}
    for work in WORKS:
        served, looped = _measure(work, max(1, plan.seconds // 3), plan.rounds)
        samples |= {work.label: served, f"{work.label}, bare": looped}
        ours, theirs = medians(served), medians(looped)
        figures = ours["rate"] / theirs["rate"], ours["cpu_us"], theirs["cpu_us"], ours["batch"]
        load = f"{work.label}; {work.encoding}, {work.model.connections} connections"
        rows.append([load, *load_cells(served), *map(figure, figures)])
    columns = ["load", *LOAD_COLUMNS, "÷ bare loop", "CPU µs a request", "bare CPU µs", "batch"]
    return Table("Other kinds of model, one row a request", columns, rows, samples)


def _measure(work: Work, seconds: int, rounds: int) -> tuple[list[Sample], list[Sample]]:
    model, loop = work.model, _quickest_loop(work.model)
    with kiln.start({"TENSORKILN_WORKERS": str(work.workers)}) as ours:
        ours.upload(model.name, model.path.read_bytes())
        ours.tree.settle()
        _turn(ours, work, 1)  # Warms caches and arenas.
        contenders = {
            work.label: partial(_turn, ours, work, seconds),
            f"bare ONNX Runtime ({loop})": partial(loop.measure, seconds),
        }
        served, looped = alternate(contenders, rounds).values()
    return served, looped


def _quickest_loop(model: Model) -> bare.Loop:
    """A stream for each core. A full search for each model would take minutes."""
    batches = {1, max(1, model.connections // CORES)}
    loops = (bare.Loop(model, CORES, 1, batch) for batch in batches)
    return max(loops, key=lambda loop: loop.measure(0.3)["rate"])


def _turn(ours: kiln.Kiln, work: Work, seconds: int) -> Sample:
    model, url = work.model, ours.server.url
    feeds = (model.feed(seed=seed) for seed in range(model.feeds))
    requests = [oip.encode(url, model.name, feed, work.encoding) for feed in feeds]
    bodies = [request.body for request in requests] if model.feeds > 1 else []
    sample = ours.cost(partial(wrk.load, requests[0], model.connections, seconds, bodies=bodies))
    # It also drains the requests that wrk abandoned, before the bare loop has its turn.
    oip.check(url, model, work.encoding)
    return sample
