"""Shares the cores between models: decides when and where their batches run.

Nothing waits for a batch to fill. A batch is whatever is waiting when a core comes free, so an idle
server adds no latency and a busy one fills its batches.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic

from tensorkiln.runtimes.engine import Cancel
from tensorkiln.serving.batch import DEFAULT_PRIORITY, Batch, Job, Result
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.groups import INLINE_SECONDS
from tensorkiln.tensors import Tensors

# The loop goes back to its sockets after running batches itself for this long.
_TICK_SECONDS = 0.005
# Between runs of requests this short, cores would wait for the loop, so a spare batch stands ready.
_SPARE_SECONDS = 0.1
# A model that has no core waits this long for one, and then shares one.
_PATIENCE_SECONDS = 0.01
# No run counts for more, or one runaway would put its model last for minutes.
_MOST_CHARGE_SECONDS = 1
# Models with this much work queued will be sharing the cores for a while.
_BACKLOG_SECONDS = 1
# A batch that goes on this long after one of its jobs was withdrawn may be stuck on that job.
_SUSPICION_SECONDS = 0.5
# A run that takes this long, and this many times the usual, may never end. Such a stray keeps its
# thread but gives up its core, so that the model's other callers are served.
_STRAY_SECONDS, _STRAY_FACTOR = 1, 20
_STRAYS_PER_CORE = 3
# With no room for another stray, such a run is stopped sooner, and tried again after all others.
_PUT_OFF_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class _Run:
    """A batch on a thread."""

    batcher: Batcher
    batch: Batch
    cancel: Cancel = field(default_factory=Cancel)
    watch: asyncio.TimerHandle | None = None


class Scheduler:
    def __init__(self, cores: int) -> None:
        self._loop = asyncio.get_running_loop()
        # Threads are made on demand, and `_start_runs` is what bounds them.
        self._threads = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="engine")
        # For a model that has the machine to itself. Its spare batch waits in this one's queue: on
        # a thread of its own, it would push the others' weights out of the caches.
        self._core_threads = ThreadPoolExecutor(cores, thread_name_prefix="engine")
        self._cores = cores
        self._waiting: dict[Batcher, None] = {}
        """Exactly those that have jobs, in the order of their turns."""
        self._waking: set[Batcher] = set()
        self._runs: list[_Run] = []
        """Those that hold a core or are next for one, oldest first."""
        self._strays: set[_Run] = set()
        self._seconds_spent = 0.0
        self._backlogs = 1
        self._tick_is_due = False
        self._reminder: asyncio.TimerHandle | None = None

    def submit(
        self, batcher: Batcher, inputs: Tensors, done: Callable[[Result], None], priority: int = 0
    ) -> Job:
        """`done` is called once, later, on the event loop. It must not raise."""
        group, rows = batcher.groups.place(inputs)
        job = Job(inputs, group, rows, priority or DEFAULT_PRIORITY, done)
        batcher.add(job)
        self._enlist(batcher)
        return job

    def withdraw(self, batcher: Batcher, job: Job) -> None:
        """Drop a job that nobody waits for any more, and stop its run if that was all of it."""
        job.done = None
        if batcher.remove(job):
            self._delist_if_empty(batcher)
            return
        for run in (*self._runs, *self._strays):
            if job in run.batch.jobs:
                if any(other.done for other in run.batch.jobs):
                    self._loop.call_later(_SUSPICION_SECONDS, run.cancel.request)
                else:
                    run.cancel.request()

    def wait(self, batcher: Batcher, ahead: float) -> float:
        """The seconds until a job would start if so many were ahead of it, running or not."""
        if ahead < self._cores:
            return 0
        cores = min(self._cores / self._backlogs, self._streams(batcher))
        return (ahead - self._cores) * batcher.seconds_per_job / cores

    def _enlist(self, batcher: Batcher) -> None:
        if batcher not in self._waiting:
            self._waiting[batcher] = None
            # Time spent idle earns no credit.
            batcher.seconds_spent = max(batcher.seconds_spent, self._seconds_spent)
        if not self._tick_is_due:
            self._tick_soon()

    def _delist_if_empty(self, batcher: Batcher) -> None:
        if not batcher.has_jobs:
            self._waiting.pop(batcher, None)

    def _tick_soon(self) -> None:
        # Not at once: the other requests that arrive in this tick can still join.
        self._tick_is_due = True
        self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        """Run what is cheap here and now, a batch for each model in turn. Start the rest."""
        self._tick_is_due = False
        turns = deque(self._waiting)
        until = monotonic() + _TICK_SECONDS
        while turns and monotonic() < until:
            batcher = turns.popleft()
            if batch := batcher.take_inline():
                self._delist_if_empty(batcher)
                batch.run(batcher.engine)
                batcher.learn(batch)
                self._answer(batcher, batch)
                if batcher.has_jobs:
                    turns.append(batcher)
        if self._waiting:
            self._start_runs()
        if turns and not self._tick_is_due:
            self._tick_soon()

    def _start_runs(self) -> None:
        """Give each free core to the model that has the fewest, and has had the least."""
        while ready := [batcher for batcher in self._waiting if self._may_start(batcher)]:
            batcher = min(ready, key=lambda each: (each.running, each.seconds_spent))
            # A model that has the machine to itself is bounded by its own streams.
            if (extra := len(self._runs) - self._cores) >= 0 and batcher.running < len(self._runs):
                if batcher.running:
                    return
                # The wait grows with the crowd, so slow models do not all get a thread at once.
                delay = self._runs[-1].batch.started + _PATIENCE_SECONDS * (1 + extra) - monotonic()
                if delay > 0:
                    if self._reminder:
                        self._reminder.cancel()
                    self._reminder = self._loop.call_later(delay, self._start_runs)
                    return
            if batcher.engine.loaded:
                self._start(batcher)
            else:
                self._wake(batcher)

    def _may_start(self, batcher: Batcher) -> bool:
        return batcher.running < self._streams(batcher) and batcher not in self._waking

    def _streams(self, batcher: Batcher) -> int:
        spare = batcher.info.steady and 0 < batcher.seconds_per_job < _SPARE_SECONDS
        return batcher.info.streams or self._cores + spare

    def _start(self, batcher: Batcher) -> None:
        batch = batcher.take(self._streams(batcher))
        self._delist_if_empty(batcher)
        quiet = not (self._waiting or self._strays) and len(self._runs) <= self._cores // 4
        batch.spread = quiet and (batch.group.seconds_per_row or 0) * batch.rows > INLINE_SECONDS
        batch.group.running_rows += batch.rows
        batcher.running += 1
        self._seconds_spent = batcher.seconds_spent
        self._runs.append(run := _Run(batcher, batch))
        by_cores = batcher.info.streams is None
        alone = by_cores and batcher.info.steady and batcher.running == len(self._runs)
        (self._core_threads if alone else self._threads).submit(self._run_on_thread, run)
        if by_cores and not batcher.info.steady:
            self._watch(run)

    def _run_on_thread(self, run: _Run) -> None:
        run.batch.run(run.batcher.engine, run.cancel)
        self._loop.call_soon_threadsafe(self._finish, run)

    def _finish(self, run: _Run) -> None:
        batcher, batch = run.batcher, run.batch
        if run.watch:
            run.watch.cancel()
            run.watch = None
        if run in self._strays:
            self._strays.remove(run)
            batcher.strays -= 1
        else:
            self._runs.remove(run)
            batcher.running -= 1
        batch.group.running_rows -= batch.rows
        batcher.seconds_spent += min(batch.ended - batch.started, _MOST_CHARGE_SECONDS)
        batcher.learn(batch)
        self._backlogs = sum(each.seconds_queued > _BACKLOG_SECONDS for each in self._waiting) or 1
        # The core gets its next batch before the loop spends time on this one's answers.
        self._start_runs()
        self._answer(batcher, batch)

    def _answer(self, batcher: Batcher, batch: Batch) -> None:
        for job in reversed(batch.answer()):
            batcher.add(job, first=True)
            self._enlist(batcher)

    def _wake(self, batcher: Batcher) -> None:
        def woken(loading: asyncio.Future[None]) -> None:
            self._waking.remove(batcher)
            if isinstance(error := loading.exception(), Exception):
                self._waiting.pop(batcher, None)
                for job in batcher.take_all():
                    job.complete(error)
            self._start_runs()

        self._waking.add(batcher)
        asyncio.wrap_future(batcher.engine.wake()).add_done_callback(woken)

    def _watch(self, run: _Run) -> None:
        least = _STRAY_SECONDS if self._may_stray(run.batcher) else _PUT_OFF_SECONDS
        delay = max(least, _STRAY_FACTOR * run.batcher.seconds_per_job * len(run.batch.jobs))
        run.watch = self._loop.call_later(delay, self._set_aside, run)

    def _may_stray(self, batcher: Batcher) -> bool:
        return batcher.strays < _STRAYS_PER_CORE * self._cores

    def _set_aside(self, run: _Run) -> None:
        batcher = run.batcher
        if self._may_stray(batcher):
            self._runs.remove(run)
            self._strays.add(run)
            batcher.running -= 1
            batcher.strays += 1
            self._start_runs()
        # To stop a confined run is to kill its child, and the others in it.
        elif batcher.has_fresh_jobs and not batcher.info.confined:
            run.batch.put_off = True
            run.cancel.request()
        else:
            self._watch(run)
