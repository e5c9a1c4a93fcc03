"""A closed loop, in which each connection asks again as soon as it is answered."""

import asyncio
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from typing import Any

import numpy as np

from tensorkiln.cli import FAILED, output, remote
from tensorkiln.cli.inputs import add_inputs, read_inputs
from tensorkiln.client import AsyncClient, KilnError
from tensorkiln.client.tensors import fit, is_typed
from tensorkiln.tensors import Tensors

_WARM_UP_SHARE = 0.1
# Past this share of a core, it is this command that sets the pace.
_BUSY = 0.8


def add_flags(parser: ArgumentParser) -> None:
    remote.add_model(parser)
    add_inputs(parser)
    add = parser.add_argument
    add("-c", "--connections", type=_connections, default=16, help="requests at a time (16)")
    add("-s", "--seconds", type=remote.seconds, default=5, help="how long to measure (5)")


def _connections(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1000:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000")
    return int(text)


def run(flags: Namespace) -> int | None:
    with remote.connect(flags) as client:
        inputs = read_inputs(client, flags)
        if not is_typed(inputs):
            inputs = fit(inputs, client.metadata(*flags.model))
        # Loads the model, and turns a wrong input into one message instead of thousands.
        client.infer(flags.model.name, inputs, flags.model.version)
    result = asyncio.run(_measure(inputs, flags))
    result["inputs"] = {name: array.shape for name, array in inputs.items()}
    if flags.json:
        output.dump(result)
    else:
        _show(result)
    return FAILED if result["failures"] else None


async def _measure(inputs: Tensors, flags: Namespace) -> dict[str, Any]:
    name, version = flags.model
    latencies: list[float] = []
    failures: Counter[str] = Counter()

    async def ask_until(end: float) -> None:
        while (start := time.perf_counter()) < end:
            try:
                await client.infer(name, inputs, version)
                latencies.append(1000 * (time.perf_counter() - start))
            except KilnError as error:
                failures[error.code] += 1
            # A socket that is always ready would never let the other connections run.
            await asyncio.sleep(0)

    async with AsyncClient(flags.url, flags.key, timeout=flags.timeout, retries=0) as client:
        for planned in (_WARM_UP_SHARE * flags.seconds, flags.seconds):
            latencies.clear()
            failures.clear()
            began, cpu = time.perf_counter(), time.process_time()
            await asyncio.gather(*(ask_until(began + planned) for _ in range(flags.connections)))
            seconds = time.perf_counter() - began
    points = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if latencies else {}
    return {
        "connections": flags.connections,
        "seconds": seconds,
        "requests": len(latencies),
        "requests_per_second": len(latencies) / seconds,
        "latency_ms": {key: float(np.percentile(latencies, at)) for key, at in points.items()},
        "failures": dict(failures),
        "client_cpu": (time.process_time() - cpu) / seconds,
    }


def _show(result: dict[str, Any]) -> None:
    latencies = (f"{key} {output.number(ms)} ms" for key, ms in result["latency_ms"].items())
    output.facts(
        inputs=", ".join(f"{name} {list(shape)}" for name, shape in result["inputs"].items()),
        load=f"{result['connections']} connections for {result['seconds']:.1f} s",
        throughput=f"{output.number(result['requests_per_second'])} requests/s",
        latency=", ".join(latencies),
        failures=", ".join(f"{count} {code}" for code, count in result["failures"].items()) or "0",
        note=result["client_cpu"] > _BUSY
        and "this command used a whole core, so the server may be quicker still; try wrk",
    )
