"""Starts tensorkiln as a user would: default settings and an empty data folder."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.machine import CACHE, BenchmarkError, installed
from benchmarks.models import Tensors
from benchmarks.oip import http
from benchmarks.process import HOST, Tree, free_port, launch
from benchmarks.rounds import Sample, progress
from benchmarks.server import Server

NAME = "tensorkiln"


@dataclass(frozen=True)
class Kiln:
    port: int
    tree: Tree
    data: Path

    @property
    def server(self) -> Server:
        return Server(NAME, installed(NAME), f"http://{HOST}:{self.port}", self.tree)

    @property
    def api(self) -> psutil.Process:
        # The last, because a supervisor may hold the socket that it hands to its child.
        return [member for member, _, port in self.tree.listeners() if port == self.port][-1]

    def upload(self, name: str, content: bytes, *, cached: bool = False) -> float:
        """Returns the seconds from the first byte sent until the model is ready."""
        # On the CPU even where there is a GPU, because that is where its rivals run.
        url = f"{self.server.url}/v2/models/{name}?wait=true&device=cpu"
        start = time.perf_counter()
        # As a file, since httpx copies what is left of one large buffer after each send.
        response = http.post(url, content=BytesIO(content))
        seconds = time.perf_counter() - start
        if response.status_code != httpx.codes.CREATED:
            raise BenchmarkError(f"uploading {name}: {response.status_code} {response.text}")
        if response.json()["engine"]["cached"] != cached:
            raise BenchmarkError(
                f"uploading {name}: expected a cache {'hit' if cached else 'miss'}"
            )
        return seconds

    def tune(self, name: str, model: Path, samples: Tensors, **options: Any) -> dict[str, Any]:
        """Uploads with samples. Returns the status, with the `seconds` that it took to be ready."""
        archive, start = BytesIO(), time.perf_counter()
        np.savez(archive, **samples)
        with model.open("rb") as file:
            response = http.post(
                f"{self.server.url}/v2/models/{name}",
                params={"wait": True, "device": "cpu"} | options,
                files={"model": file, "samples": archive.getvalue()},
            )
        if response.status_code != httpx.codes.CREATED:
            raise BenchmarkError(f"uploading {name}: {response.status_code} {response.text}")
        status = response.json()
        for candidate in status["report"]["candidates"]:
            progress("  " + ", ".join(f"{k} {v}" for k, v in candidate.items() if v is not None))
        return status | {"seconds": time.perf_counter() - start}

    def cost(self, load: Callable[[], Sample]) -> Sample:
        """Adds to the load's sample the server's CPU time for a row, and the mean batch."""
        before = self._totals()
        sample = load()
        cpu, rows, runs = (now - then for now, then in zip(self._totals(), before, strict=True))
        return sample | {"cpu_us": 1e6 * cpu / rows, "batch": rows / runs}

    def _totals(self) -> tuple[float, int, int]:
        stats = http.get(f"{self.server.url}/v2/models/stats").json()["model_stats"]
        rows, runs = (
            sum(each[key] for each in stats) for key in ("inference_count", "execution_count")
        )
        return self.tree.cpu_seconds(), rows, runs


@contextmanager
def start(env: Mapping[str, str] | None = None) -> Iterator[Kiln]:
    port = free_port()
    program = Path(sys.executable).with_name(NAME)
    ready = f"http://{HOST}:{port}/v2/health/ready"
    # Not in the system's temporary folder, which may be held in memory and so make fsync free.
    with TemporaryDirectory(prefix="data-", dir=CACHE) as data:
        command = [str(program), "serve", "--port", str(port), "--data-dir", data]
        with launch(NAME, command, env or {}, lambda: http.get(ready)) as tree:
            yield Kiln(port, tree, Path(data))
