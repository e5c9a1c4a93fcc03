"""Puts one server under load with wrk."""

import json
import subprocess
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from benchmarks.machine import CORES, BenchmarkError
from benchmarks.oip import Request
from benchmarks.rounds import Sample


def load(
    request: Request,
    connections: int,
    seconds: int,
    paths: Sequence[str] = (),
    bodies: Sequence[bytes] = (),
) -> Sample:
    """Any `paths` and `bodies` stand in for those of the request, in turn."""
    threads = min(connections, max(1, CORES // 4))
    command = ["wrk", f"-t{threads}", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"]
    command += ["-s", str(Path(__file__).with_suffix(".lua"))]
    command += [f"-H{name}: {value}" for name, value in request.headers.items()]
    command += [request.url, "--"]
    with TemporaryDirectory() as folder:
        turns = product(paths or [urlsplit(request.url).path], bodies or [request.body])
        for number, (path, body) in enumerate(turns):
            (file := Path(folder, str(number))).write_bytes(body)
            command += [path, str(file)]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        raise BenchmarkError(f"{request.url}: wrk failed: {run.stderr or run.stdout}")
    result = json.loads(run.stdout.splitlines()[-1])
    # A refusal is cheap to send, so one that was counted would flatter the server.
    if result["bad_status"] or result["broken"] or not result["requests"]:
        raise BenchmarkError(
            f"{request.url}: {result['requests']} replies, {result['bad_status']} of them errors, "
            f"and {result['broken']} socket errors or timeouts"
        )
    return {
        "rate": result["requests"] / result["us"] * 1e6,
        "p50_ms": result["p50_us"] / 1e3,
        "p99_ms": result["p99_us"] / 1e3,
    }
