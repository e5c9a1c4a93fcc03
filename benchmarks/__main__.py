"""Measures tensorkiln against other model servers and against bare ONNX Runtime.

Tables go to standard output, progress to standard error, and every sample to .bench/results/.
A wrong answer or a failed request ends the run; a missed goal is only marked in its table.
"""

import argparse
import json
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import httpx
import onnxruntime

from benchmarks import kiln, machine, rivals
from benchmarks.machine import CACHE, BenchmarkError
from benchmarks.models import MINILM, MODELS, RESNET50
from benchmarks.report import Table
from benchmarks.rounds import progress
from benchmarks.server import Server
from benchmarks.suites import (
    Plan,
    catalog,
    clients,
    cluster,
    faults,
    frameworks,
    gpu,
    graphs,
    growth,
    interfaces,
    lifecycle,
    overload,
    real,
    tiny,
    variety,
    wide,
)

SUITES: dict[str, Callable[[Plan], Table]] = {
    "tiny": tiny.throughput,
    "latency": tiny.latency,
    "minilm": partial(real.throughput, MINILM),
    "resnet50": partial(real.throughput, RESNET50),
    "lone": partial(real.latency, [MINILM, RESNET50]),
    "torchscript": partial(frameworks.compare, frameworks.TORCHSCRIPT),
    "savedmodel": partial(frameworks.compare, frameworks.SAVEDMODEL),
    "interfaces": interfaces.compare,
    "clients": clients.compare,
    "wide": wide.sweep,
    "variety": variety.compare,
    "overload": overload.endure,
    "gpu": gpu.compare,
    "graphs": graphs.times,
    "cluster": cluster.compare,
    "lifecycle": lifecycle.costs,
    "catalog": catalog.growth,
    "growth": growth.tenfold,
    "faults": faults.costs,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    on_cpu = [name for name in SUITES if name != "gpu"]
    add("--suites", nargs="+", choices=SUITES, default=on_cpu, help="default: all but gpu")
    add(
        "--peers",
        nargs="*",
        choices=[*rivals.REQUIREMENTS, "all"],
        default=rivals.DEFAULT,
        help=f"servers to install for the tiny suite (default: {' '.join(rivals.DEFAULT)})",
    )
    add(
        "--peer",
        action="append",
        type=_named_url,
        default=[],
        metavar="NAME=URL",
        help="a running OIP server; it joins the suites whose model it serves, under the names "
        + ", ".join(model.name for model in MODELS),
    )
    add("--seconds", type=_positive, default=5, help="a turn, doubled for real models (default: 5)")
    add("--rounds", type=_positive, default=3, help="turns for each server (default: 3)")
    add("--write-models", type=Path, metavar="DIR", help="write DIR/NAME/1/model.onnx and exit")
    return parser.parse_args()


def write_models(folder: Path) -> None:
    for model in MODELS:
        version = folder / model.name / "1"
        version.mkdir(parents=True, exist_ok=True)
        print(shutil.copy(model.path, version / "model.onnx"))


def run(options: argparse.Namespace) -> None:
    if not shutil.which("wrk"):
        raise BenchmarkError("wrk is not installed; on Debian or Ubuntu: apt-get install wrk")
    peers = list(rivals.REQUIREMENTS) if "all" in options.peers else options.peers
    remotes = [Server.at(name, url) for name, url in options.peer]
    for remote in remotes:
        if not any(map(remote.serves, MODELS)):
            raise BenchmarkError(f"{remote.name} serves none of the models; see --write-models")
    plan = Plan(options.seconds, options.rounds, peers, remotes)

    setup = machine.describe() | {
        kiln.NAME: machine.installed(kiln.NAME),
        "ONNX Runtime": onnxruntime.__version__,
        **{remote.name: remote.version for remote in remotes},
        "method": f"medians of {plan.rounds} alternating rounds, --seconds {plan.seconds}",
    }
    tables = [Table("Setup", ["item", "value"], [list(item) for item in setup.items()])]
    print(tables[0], flush=True)
    results = CACHE / "results" / f"{datetime.now(UTC):%Y%m%d-%H%M%S}.json"
    results.parent.mkdir(parents=True, exist_ok=True)
    for name in options.suites:
        progress(name)
        tables.append(SUITES[name](plan))
        print(tables[-1], flush=True)
        # After each suite, so that a later failure loses nothing.
        results.write_text(json.dumps([asdict(table) for table in tables], indent=1))
    progress(f"samples are in {results}")


def _named_url(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not name or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("expected NAME=http://HOST:PORT")
    if name in (kiln.NAME, *rivals.REQUIREMENTS):
        raise argparse.ArgumentTypeError(f"{name} is the name of a built-in server")
    return name, url.rstrip("/")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def main() -> None:
    options = parse()
    # Unwind as on Ctrl-C: a paused server that was left behind would never exit by itself.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        if options.write_models:
            write_models(options.write_models)
        else:
            run(options)
    except BenchmarkError as error:
        sys.exit(f"benchmark failed: {error}")
    except httpx.HTTPError as error:
        sys.exit(f"benchmark failed: {error.request.url}: {error}")
    except KeyboardInterrupt:
        sys.exit("benchmark interrupted")


if __name__ == "__main__":
    main()
