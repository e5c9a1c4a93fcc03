"""A running server, whoever made it, and how it is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from benchmarks import oip, wrk
from benchmarks.models import Load
from benchmarks.process import Tree
from benchmarks.rounds import Sample


@dataclass(frozen=True)
class Server:
    name: str
    version: str
    url: str
    # None for a server given by URL, which is not ours to pause.
    tree: Tree | None = None
    encodings: tuple[oip.Encoding, ...] = ("binary", "JSON")

    @classmethod
    def at(cls, name: str, url: str) -> "Server":
        about = oip.http.get(f"{url}/v2").raise_for_status().json()
        version = f"{about.get('name')} {about.get('version')}"
        if "binary_tensor_data" in about.get("extensions", []):
            return cls(name, version, url)
        return cls(name, version, url, encodings=("JSON",))

    def serves(self, model: Load) -> bool:
        response = oip.http.get(f"{self.url}/v2/models/{model.name}/ready")
        return response.status_code == httpx.codes.OK

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wakes the server, and pauses it afterwards: some poll when they are idle."""
        if self.tree:
            self.tree.resume()
        yield
        if self.tree:
            self.tree.pause()

    def measure(
        self, model: Load, encoding: oip.Encoding, connections: int, seconds: int
    ) -> Sample:
        request = oip.encode(self.url, model.name, model.feed(), encoding)
        with self.turn():
            # Each check also queues behind the requests that wrk abandoned, and so drains them.
            oip.check(self.url, model, encoding)
            wrk.load(request, connections, seconds=1)  # Warms caches and arenas.
            oip.check(self.url, model, encoding)
            sample = wrk.load(request, connections, seconds)
            oip.check(self.url, model, encoding)
        return sample
