"""A small and a large tensor through each interface, into models that do next to nothing."""

import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import numpy as np
import orjson

from benchmarks import kiln, oip, rivals, rpc, wrk
from benchmarks.models import MLP, POOL, Model, Tensors
from benchmarks.process import HOST, free_port
from benchmarks.report import Table, at_least, figure, load_cells
from benchmarks.rounds import Sample, Samples, alternate, medians
from benchmarks.server import Server
from benchmarks.suites import Plan

SIZES = {"small": MLP, "large": POOL}
PEERS = ("kserve", "mlserver")
OIP_JSON, TF_SERVING = f"{kiln.NAME}, OIP JSON", f"{kiln.NAME}, TensorFlow Serving REST"
GRPC = f"{kiln.NAME}, gRPC raw"
# There are many contenders, so their turns are short.
TURNS_A_PLAN = 5

Turns = dict[str, Callable[[], Sample]]
Checked = TypeVar("Checked")


def compare(plan: Plan) -> Table:
    seconds = max(1, plan.seconds // TURNS_A_PLAN)
    rows, everything = [], {}
    for size, model in SIZES.items():
        with _contenders(model, seconds) as turns:
            samples = alternate(turns, plan.rounds)
        for name, own in samples.items():
            middle = medians(own)
            costs = [figure(middle["server_us"]), f"{middle['generator']:.0%}"]
            rows.append([size, name, *load_cells(own)[:2], *costs, *_verdict(name, samples)])
            everything[f"{size}, {name}"] = own
    columns = ["tensor", "interface", "requests/s", "range", "server CPU µs", "generator's core"]
    title = "Interfaces: 32 floats with 64 calls in flight, and 3 x 224 x 224 with 8"
    return Table(title, [*columns, "ratio", "goal"], rows, everything)


def _verdict(name: str, samples: Samples) -> list[str]:
    rates = {key: medians(own)["rate"] for key, own in samples.items()}
    if name == TF_SERVING:
        ratio = rates[name] / rates[OIP_JSON]
        return [f"{figure(ratio)} of OIP JSON", at_least(ratio, 0.85)]
    if name.startswith(PEERS):
        ratio = rates[GRPC] / rates[name]
        return [f"gRPC raw is {figure(ratio)} times this", at_least(ratio, 2)]
    return ["", ""]


@contextmanager
def _contenders(model: Model, seconds: int) -> Iterator[Turns]:
    with ExitStack() as stack:
        ports = {name: free_port() for name in (kiln.NAME, *PEERS)}
        started = stack.enter_context(kiln.start({"TENSORKILN_GRPC_PORT": str(ports[kiln.NAME])}))
        ours = started.server
        with ours.turn():
            started.upload(model.name, model.path.read_bytes())
            started.tree.settle()
        turns: Turns = {
            OIP_JSON: partial(_oip, ours, model, "JSON", seconds),
            TF_SERVING: partial(_tf_serving, ours, model, seconds),
            f"{kiln.NAME}, OIP binary": partial(_oip, ours, model, "binary", seconds),
        }
        # Each peer answers gRPC in one process, however many workers it has.
        peers = [stack.enter_context(rivals.start(name, 1, model, ports[name])) for name in PEERS]
        for server in (ours, *peers):
            for contents in ("raw", "typed"):
                address = f"{HOST}:{ports[server.name]}"
                turn = partial(_grpc, server, address, model, contents, seconds)
                turns[f"{server.name}, gRPC {contents}"] = turn
        yield turns


def _oip(server: Server, model: Model, encoding: oip.Encoding, seconds: int) -> Sample:
    request = oip.encode(server.url, model.name, model.feed(), encoding)
    check = partial(oip.check, server.url, model, encoding)
    return _turn(server, seconds, check, lambda _: wrk.load(request, model.connections, seconds))


def _tf_serving(server: Server, model: Model, seconds: int) -> Sample:
    def encode(feed: Tensors) -> oip.Request:
        body = orjson.dumps({"instances": feed["x"]}, option=orjson.OPT_SERIALIZE_NUMPY)
        url = f"{server.url}/v1/models/{model.name}:predict"
        return oip.Request(url, {"Content-Type": "application/json"}, body)

    def check() -> None:
        for feed, expected in model.cases:
            answer = encode(feed).send().raise_for_status().json()["predictions"]
            oip.compare(server.url, {"y": np.array(answer, np.float32)}, expected)

    request = encode(model.feed())
    return _turn(server, seconds, check, lambda _: wrk.load(request, model.connections, seconds))


def _grpc(
    server: Server, address: str, model: Model, contents: rpc.Contents, seconds: int
) -> Sample:
    message = rpc.encode(model.name, model.feed(), contents)
    load = partial(rpc.load, address, message, model.connections, seconds)
    return _turn(server, seconds, partial(rpc.check, address, model, contents), load)


def _turn(
    server: Server, seconds: int, check: Callable[[], Checked], load: Callable[[Checked], Sample]
) -> Sample:
    """Also the share of a core that the generator took: near 100%, it is what was measured."""
    assert server.tree
    with server.turn():
        checked = check()
        before = server.tree.cpu_seconds(), _children_seconds()
        rate = load(checked)["rate"]
        spent = server.tree.cpu_seconds() - before[0], _children_seconds() - before[1]
        check()
    return {
        "rate": rate,
        "server_us": 1e6 * spent[0] / (rate * seconds),
        "generator": spent[1] / seconds,
    }


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
