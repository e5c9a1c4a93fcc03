"""`GET /metrics`, for Prometheus. Whichever API process answers, it speaks for all of them."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, get_args

import psutil
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from tensorkiln.api.context import needs
from tensorkiln.documents import State
from tensorkiln.errors import NotFound, Unavailable
from tensorkiln.serving import counters
from tensorkiln.serving.counters import Key
from tensorkiln.serving.engines.pool import Pool
from tensorkiln.serving.traffic import Traffic
from tensorkiln.store.catalog import Catalog
from tensorkiln.store.versions import Version

router = APIRouter(tags=["operations"])

_PUBLISH_SECONDS = 1
_VERSION = ["model", "version"]
_PHASES = {
    "decode": counters.DECODE_TIME,
    "queue": counters.QUEUE_TIME,
    "run": counters.RUN_TIME,
    "encode": counters.ENCODE_TIME,
}
# In the order in which `Metrics.publish` gives them.
_OF_WORKERS = (
    (GaugeMetricFamily, "resident_memory_bytes", "Memory of the API process"),
    (GaugeMetricFamily, "held_bytes", "Requests and replies that count for --max-queue-bytes"),
    (GaugeMetricFamily, "engine_memory_bytes", "Memory of the loaded engines"),
    (GaugeMetricFamily, "engine_budget_bytes", "This process's part of --memory-budget"),
    (CounterMetricFamily, "engine_loads", "Engines that were loaded"),
    (CounterMetricFamily, "engine_evictions", "Engines that were unloaded to make room"),
)


class _Compile(NamedTuple):
    number: int
    state: str
    cached: bool
    seconds: float


@dataclass(frozen=True)
class _Scrape:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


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
        totals = {key: cells for key, cells in shared.totals().items() if key in exists}
        metrics = [*_of_requests(totals), *_of_compiles(compiles), *_of_workers(shared.published())]
        return generate_latest(_Scrape(metrics))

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
    return Response(await asyncio.to_thread(source.text), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _compile_of(version: Version) -> _Compile:
    report = version.build.report if version.build else version.report
    seconds = sum(stage.seconds for stage in report.stages) if report else 0
    return _Compile(version.number, version.state, version.cached, 0 if version.cached else seconds)


def _of_requests(totals: dict[Key, list[float]]) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        "tensorkiln_requests", "Inference requests that ended", labels=[*_VERSION, "outcome"]
    )
    latency = HistogramMetricFamily(
        "tensorkiln_request_seconds", "Time in the server of successes", labels=_VERSION
    )
    phases = CounterMetricFamily(
        "tensorkiln_phase_seconds", "Where that time went", labels=[*_VERSION, "phase"]
    )
    batches = HistogramMetricFamily("tensorkiln_batch_rows", "Rows in each run", labels=_VERSION)
    pending = GaugeMetricFamily(
        "tensorkiln_pending_requests", "Requests that are queued or running", labels=_VERSION
    )
    for (name, number), cells in totals.items():
        labels = [name, str(number)]
        for outcome, count in zip(counters.OUTCOMES, cells, strict=False):
            requests.add_metric([*labels, outcome], count)
        for phase, cell in _PHASES.items():
            phases.add_metric([*labels, phase], cells[cell])
        buckets = _buckets(counters.LATENCY_BOUNDS, cells[counters.LATENCIES])
        latency.add_metric(labels, buckets, cells[counters.SUCCESS_TIME])
        buckets = _buckets(counters.BATCH_BOUNDS, cells[counters.BATCHES])
        batches.add_metric(labels, buckets, cells[counters.BATCH_ROWS])
        pending.add_metric(labels, cells[counters.PENDING])
    yield from (requests, latency, phases, batches, pending)


def _buckets(bounds: Sequence[float], counts: list[float]) -> list[tuple[str, float]]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    return list(zip(names, accumulate(counts), strict=True))


def _of_compiles(compiles: dict[str, list[_Compile]]) -> Iterator[Metric]:
    states = GaugeMetricFamily("tensorkiln_versions", "Versions in each state", labels=["state"])
    seconds = GaugeMetricFamily(
        "tensorkiln_compile_seconds", "Time that a version's compile took", labels=_VERSION
    )
    cached = GaugeMetricFamily(
        "tensorkiln_engine_cache_hit", "1 if the engine came from the cache", labels=_VERSION
    )
    counts = Counter(dict.fromkeys(get_args(State), 0))
    for name, history in compiles.items():
        for each in history:
            counts[each.state] += 1
            if each.state in ("ready", "failed"):
                seconds.add_metric([name, str(each.number)], each.seconds)
                cached.add_metric([name, str(each.number)], each.cached)
    for state, count in counts.items():
        states.add_metric([state], count)
    yield from (states, seconds, cached)


def _of_workers(published: list[list[float]]) -> Iterator[Metric]:
    for index, (family, name, meaning) in enumerate(_OF_WORKERS):
        metric = family(f"tensorkiln_{name}", meaning, labels=["worker"])
        for worker, figures in enumerate(published):
            metric.add_metric([str(worker)], figures[index])
        yield metric
