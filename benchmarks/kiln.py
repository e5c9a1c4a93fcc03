"""Starts tensorkiln as a user would: default settings and an empty data folder."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from benchmarks.machine import CACHE, BenchmarkError, installed
from benchmarks.oip import http
from benchmarks.process import HOST, Tree, free_port, launch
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
