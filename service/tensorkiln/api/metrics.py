"""`GET /metrics`, for Prometheus. Whichever API process answers, it speaks for all of them."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, TypeAlias, get_args

import psutil
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from tensorkiln.api.routes.dependencies import needs
from tensorkiln.documents import State
from tensorkiln.errors import NotFound, Unavailable
from tensorkiln.serving import counters
from tensorkiln.serving.engines.pool import Pool
from tensorkiln.serving.traffic import Traffic
from tensorkiln.store.catalog import Catalog
from tensorkiln.store.versions import Version

router = APIRouter(tags=["operations"])

Totals: TypeAlias = dict[str, list[float]]
"""Each version's cells, by the text of its labels."""

_MEDIA_TYPE = "text/plain; version=0.0.4"
_PUBLISH_SECONDS = 1
_PHASES = {
    "decode": counters.DECODE_TIME,
    "queue": counters.QUEUE_TIME,
    "run": counters.RUN_TIME,
    "encode": counters.ENCODE_TIME,
}
# In the order in which `Metrics.publish` gives them.
_OF_WORKERS = (
    ("resident_memory_bytes", "gauge", "Memory of the API process"),
    ("held_bytes", "gauge", "Requests and replies that count for --max-queue-bytes"),
    ("engine_memory_bytes", "gauge", "Memory of the loaded engines"),
    ("engine_budget_bytes", "gauge", "This process's part of --memory-budget"),
    ("engine_loads_total", "counter", "Engines that were loaded"),
    ("engine_evictions_total", "counter", "Engines that were unloaded to make room"),
)


class _Compile(NamedTuple):
    number: int
    state: str
    cached: bool
    seconds: float


class Metrics:
    def __init__(self, traffic: Traffic, pool: Pool, catalog: Catalog, target: str) -> None:
        self._traffic, self._pool, self._catalog, self._target = traffic, pool, catalog, target
        self._process = psutil.Process()
        self._compiles: dict[str, list[_Compile]] = {}
        self._revision = 0
        self._reading = threading.Lock()

    async def keep_publishing(self) -> None:
        while True:
            self.publish()
            await asyncio.sleep(_PUBLISH_SECONDS)

    def publish(self) -> None:
        """Tell the other processes what they cannot see of this one."""
        pool, memory = self._pool, self._process.memory_info().rss
        self._traffic.counters.publish(
            memory, self._traffic.room.held, pool.used, pool.budget, pool.loads, pool.evictions
        )

    def text(self) -> bytes:
        shared = self._traffic.counters
        self._read_catalog()
        compiles = self._compiles
        # A process that no longer serves a model does not hear of its deletion.
        exists = {(name, each.number) for name in compiles for each in compiles[name]}
        totals = {_labels(*key): cells for key, cells in shared.totals().items() if key in exists}
        metrics = [*_of_requests(totals), *_of_compiles(compiles), *_of_workers(shared.published())]
        return "".join(metrics).encode()

    def _read_catalog(self) -> None:
        """Only what has changed. In an outage of the store, the rest is still worth having."""
        with self._reading, suppress(Unavailable):
            changes = self._catalog.changed_since(self._revision)
            self._compiles = self._compiles | {name: self._history(name) for name in changes}
            self._revision = max(changes.values(), default=self._revision)

    def _history(self, name: str) -> list[_Compile]:
        try:
            return [_compile_of(each) for each in self._catalog.history(name, self._target)]
        except NotFound:
            return []


@router.get("/metrics", dependencies=needs("api"), response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Requests, latency, queues, batches, compiles and memory, in Prometheus's text format."""
    source: Metrics = request.state.metrics
    source.publish()
    return Response(await asyncio.to_thread(source.text), media_type=_MEDIA_TYPE)


def _compile_of(version: Version) -> _Compile:
    report = version.build.report if version.build else version.report
    seconds = sum(stage.seconds for stage in report.stages) if report else 0
    return _Compile(version.number, version.state, version.cached, 0 if version.cached else seconds)


def _family(name: str, kind: str, meaning: str, samples: Iterable[str]) -> str:
    """Each sample is what follows the name on its line. A model's name needs no escaping.

    prometheus_client takes ten times as long, and holds the interpreter lock as it does.
    """
    name = f"tensorkiln_{name}"
    return f"\n{name}".join([f"# HELP {name} {meaning}\n# TYPE {name} {kind}", *samples]) + "\n"


def _labels(name: str, number: int) -> str:
    return f'model="{name}",version="{number}"'


def _of_requests(totals: Totals) -> Iterator[str]:
    outcomes = _split(totals, "outcome", {name: at for at, name in enumerate(counters.OUTCOMES)})
    yield _family("requests_total", "counter", "Inference requests that ended", outcomes)
    times = _histogram(totals, counters.LATENCY_BOUNDS, counters.LATENCIES, counters.SUCCESS_TIME)
    yield _family("request_seconds", "histogram", "Time in the server of successes", times)
    phases = _split(totals, "phase", _PHASES)
    yield _family("phase_seconds_total", "counter", "Where that time went", phases)
    rows = _histogram(totals, counters.BATCH_BOUNDS, counters.BATCHES, counters.BATCH_ROWS)
    yield _family("batch_rows", "histogram", "Rows in each run", rows)
    pending = (f"{{{labels}}} {cells[counters.PENDING]}" for labels, cells in totals.items())
    yield _family("pending_requests", "gauge", "Requests that are queued or running", pending)


def _split(totals: Totals, label: str, places: dict[str, int]) -> Iterator[str]:
    for labels, cells in totals.items():
        for value, place in places.items():
            yield f'{{{labels},{label}="{value}"}} {cells[place]}'


def _histogram(
    totals: Totals, bounds: Sequence[float], buckets: slice, total: int
) -> Iterator[str]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    for labels, cells in totals.items():
        for bound, count in zip(names, accumulate(map(int, cells[buckets])), strict=True):
            yield f'_bucket{{{labels},le="{bound}"}} {count}'
        yield f"_count{{{labels}}} {count}"
        yield f"_sum{{{labels}}} {cells[total]}"


def _of_compiles(compiles: dict[str, list[_Compile]]) -> Iterator[str]:
    every = {_labels(name, each.number): each for name in compiles for each in compiles[name]}
    counts = Counter(each.state for each in every.values())
    states = (f'{{state="{state}"}} {counts[state]}' for state in get_args(State))
    yield _family("versions", "gauge", "Versions in each state", states)
    ended = [(labels, each) for labels, each in every.items() if each.state in ("ready", "failed")]
    seconds = (f"{{{labels}}} {each.seconds}" for labels, each in ended)
    yield _family("compile_seconds", "gauge", "Time that a version's compile took", seconds)
    cached = (f"{{{labels}}} {each.cached:d}" for labels, each in ended)
    yield _family("engine_cache_hit", "gauge", "1 if the engine came from the cache", cached)


def _of_workers(published: list[list[float]]) -> Iterator[str]:
    for about, figures in zip(_OF_WORKERS, zip(*published, strict=True), strict=False):
        yield _family(*about, (f'{{worker="{at}"}} {figure}' for at, figure in enumerate(figures)))
