"""The Python client against tritonclient, on models so cheap that the client is what counts."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
from tritonclient import http as triton
from tritonclient.http import aio as triton_aio

from benchmarks import kiln
from benchmarks.machine import BenchmarkError
from benchmarks.report import Table, at_least, figure
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan
from tensorkiln.client import AsyncClient, Client

Turn = Callable[[np.ndarray, int, float], Sample]

IMAGE = (1, 3, 224, 224)
# The shape that is sent, and how many of its numbers come back.
CASES = {
    "32 floats in, 4 out": ((1, 32), 4),
    "an image in, 1,000 floats out": (IMAGE, 1000),
    "an image in, an image out": (IMAGE, 3 * 224 * 224),
}
RIVALS = {"Client": "tritonclient.http", "AsyncClient": "tritonclient.http.aio"}


def compare(plan: Plan) -> Table:
    rows, samples = [], {}
    with kiln.start() as ours, _clients(ours.server.url) as turns:
        for case, (shape, count) in CASES.items():
            ours.upload(_name(count), _first_numbers(shape, count))
            ours.tree.settle()
            x = np.random.default_rng(0).random(shape, np.float32)
            timed = {
                name: partial(turn, x, count, plan.seconds / 4) for name, turn in turns.items()
            }
            own = alternate(timed, plan.rounds)
            samples |= {f"{case}, {name}": each for name, each in own.items()}
            for name, each in own.items():
                middle = medians(each)
                row = [case, name, figure(middle["rate"]), figure(middle["cpu_us"]), "", ""]
                if name in RIVALS:
                    ratio = middle["rate"] / medians(own[RIVALS[name]])["rate"]
                    row[-2:] = figure(ratio), at_least(ratio, 1 if shape == IMAGE else None)
                rows.append(row)
    columns = ["tensors", "client", "requests/s", "client CPU µs", "÷ tritonclient", "goal"]
    return Table("Clients, one request at a time", columns, rows, samples)


def _name(count: int) -> str:
    return f"first-{count}"


def _first_numbers(shape: tuple[int, ...], count: int) -> bytes:
    return f"""
        <ir_version: 10, opset_import: ["" : 21]>
        first (float{list(shape)} x) => (float[1, {count}] y)
        <int64[1] start = {{0}}, int64[1] end = {{{count}}}, int64[1] axis = {{1}}>
        {{ flat = Flatten(x)  y = Slice(flat, start, end, axis) }}
    """.encode()


@contextmanager
def _clients(url: str) -> Iterator[dict[str, Turn]]:
    """Each goes from an array to an array, as its own manual shows."""
    address = url.removeprefix("http://")

    def triton_inputs(x: np.ndarray) -> list[triton.InferInput]:
        tensor = triton.InferInput("x", x.shape, "FP32")
        tensor.set_data_from_numpy(x)
        return [tensor]

    async def open_triton_aio() -> triton_aio.InferenceServerClient:
        return triton_aio.InferenceServerClient(address)

    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        ours = stack.enter_context(Client(url))
        theirs = stack.enter_context(closing(triton.InferenceServerClient(address)))
        ours_async, theirs_async = AsyncClient(url), runner.run(open_triton_aio())
        for client in (ours_async, theirs_async):
            stack.callback(lambda client=client: runner.run(client.close()))

        async def ask_ours(name: str, x: np.ndarray) -> np.ndarray:
            return ours.infer(name, {"x": x})["y"]

        async def ask_theirs(name: str, x: np.ndarray) -> np.ndarray:
            return theirs.infer(name, triton_inputs(x)).as_numpy("y")

        async def ask_ours_async(name: str, x: np.ndarray) -> np.ndarray:
            return (await ours_async.infer(name, {"x": x}))["y"]

        async def ask_theirs_async(name: str, x: np.ndarray) -> np.ndarray:
            return (await theirs_async.infer(name, triton_inputs(x))).as_numpy("y")

        asks = {
            "Client": ask_ours,
            RIVALS["Client"]: ask_theirs,
            "AsyncClient": ask_ours_async,
            RIVALS["AsyncClient"]: ask_theirs_async,
        }
        yield {name: lambda *a, ask=ask: runner.run(_turn(ask, *a)) for name, ask in asks.items()}


async def _turn(ask: Callable, x: np.ndarray, count: int, seconds: float) -> Sample:
    name = _name(count)
    for planned in (seconds / 10, seconds):
        start, cpu, requests = time.perf_counter(), time.process_time(), 0
        while not requests or time.perf_counter() < start + planned:
            y = await ask(name, x)
            requests += 1
        elapsed, cpu = time.perf_counter() - start, time.process_time() - cpu
        if not np.array_equal(y, x.reshape(1, -1)[:, :count]):
            raise BenchmarkError(f"a client got a wrong answer from {name}")
    return {"rate": requests / elapsed, "cpu_us": 1e6 * cpu / requests}
