"""A model so small that the server's own overhead is all there is to measure."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks import kiln, rivals
from benchmarks.models import MLP
from benchmarks.report import LOAD_COLUMNS, Table, at_least, at_most, figure, load_cells
from benchmarks.rounds import Samples, alternate, medians
from benchmarks.server import Server
from benchmarks.suites import Plan

# "triton" is Triton with its C++ ONNX Runtime backend, which can only be given by URL.
RATE_GOALS = {"triton": 2}
LATENCY_GOALS = {"asgi": 1}


def throughput(plan: Plan) -> Table:
    workers = {name: rivals.best_workers(name) for name in plan.rivals}
    with _field(plan, workers) as servers:
        samples = _race(plan, servers, MLP.connections)
    rows = []
    for server in servers:
        ratio = _ratio(samples, server, "rate")
        goal = at_least(ratio, RATE_GOALS.get(server.name))
        cells = load_cells(samples[server.name])
        rows.append([server.name, server.version, *cells, figure(ratio), goal])
    columns = ["server", "version", *LOAD_COLUMNS, "tensorkiln's rate ÷ this", "goal"]
    return Table(f"Tiny MLP, JSON, {MLP.connections} connections", columns, rows, samples)


def latency(plan: Plan) -> Table:
    with _field(plan, {"asgi": 1}) as servers:
        samples = _race(plan, servers, connections=1)
    rows = []
    for server in servers:
        ratio = _ratio(samples, server, "p50_ms")
        goal = at_most(ratio, LATENCY_GOALS.get(server.name))
        cells = load_cells(samples[server.name])
        rows.append([server.name, server.version, *cells, figure(ratio), goal])
    columns = ["server", "version", *LOAD_COLUMNS, "tensorkiln's p50 ÷ this", "goal"]
    return Table("Tiny MLP, JSON, one connection", columns, rows, samples)


@contextmanager
def _field(plan: Plan, workers: dict[str, int]) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        ours = stack.enter_context(kiln.start())
        with ours.server.turn():
            ours.upload(MLP.name, MLP.path.read_bytes())
            ours.tree.settle()
        started = [stack.enter_context(rivals.start(*peer)) for peer in workers.items()]
        yield [ours.server, *(remote for remote in plan.remotes if remote.serves(MLP)), *started]


def _race(plan: Plan, servers: list[Server], connections: int) -> Samples:
    contenders = {
        server.name: partial(server.measure, MLP, "JSON", connections, plan.seconds)
        for server in servers
    }
    return alternate(contenders, plan.rounds)


def _ratio(samples: Samples, server: Server, key: str) -> float:
    return medians(samples[kiln.NAME])[key] / medians(samples[server.name])[key]
