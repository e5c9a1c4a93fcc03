"""Decides when and where batches run, for all models together.

Nothing waits for a batch to fill. A batch is whatever is waiting when a core comes free, so an idle
server adds no latency and a busy one fills its batches.
"""

import asyncio
import math
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import monotonic, thread_time

from tensorkiln.errors import DeviceLost, NotReady
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.serving.batcher import Batcher, Job, Lane, Queue, Result
from tensorkiln.tensors import Tensors

# A run this short costs less on the event loop than it would to hand over.
_INLINE_SECONDS = 0.0003
# The loop goes back to its sockets after this much of such runs.
_TICK_SECONDS = 0.005
# Work shorter than this is not split between cores.
_SPLIT_SECONDS = 0.002
# Batches stop growing here: past it they gain nothing and hold up other requests.
_BATCH_SECONDS = 0.1
# Between runs of requests this short, cores would wait for the loop. One run more fills the gaps.
_SPARE_SECONDS = 0.025
# A model that has no core waits this long for one, and then shares one.
_PATIENCE_SECONDS = 0.01
# A merged run that goes on this long after one of its jobs was withdrawn may be stuck on that job.
_SUSPICION_SECONDS = 0.5
# No run counts for more, or one runaway would put its model last for minutes.
_MOST_CHARGE_SECONDS = 1
# A run that takes this long, and this many times the usual, may never end. It keeps its thread but
# gives up its place, so that the model's other callers are served.
_STRAY_SECONDS, _STRAY_FACTOR = 1, 20
_STRAYS_PER_CORE = 3
# With no room for another stray, such a run is stopped sooner, and tried again after all others.
_PUT_OFF_SECONDS, _LAST_PRIORITY = 0.1, 2**63
_BACKLOG_SECONDS = 1
_DEFAULT_PRIORITY = 2


@dataclass(slots=True, eq=False)
class _Run:
    batcher: Batcher
    queue: Queue
    jobs: list[Job]
    rows: int
    spread: bool = False
    put_off: bool = False
    cancel: Cancel | None = None
    watch: asyncio.TimerHandle | None = None
    started: float = field(default_factory=monotonic)
    ended: float = 0
    cpu_seconds: float = 0
    outcome: list[Tensors] | Exception = field(default_factory=list)

    def execute(self) -> None:
        before = thread_time()
        try:
            self.outcome = self.batcher.execute(self.jobs, self.spread, self.cancel)
        except Exception as error:
            self.outcome = error
        self.cpu_seconds, self.ended = thread_time() - before, monotonic()


class Scheduler:
    def __init__(self, cores: int) -> None:
        self._loop = asyncio.get_running_loop()
        # Threads are made on demand, and `_start_runs` is what bounds them.
        self._threads = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="engine")
        self._cores = cores
        self._waiting: dict[Batcher, None] = {}
        self._waking: set[Batcher] = set()
        self._runs: list[_Run] = []
        """Those on threads, oldest first."""
        self._strays: set[_Run] = set()
        self._seconds_spent = 0.0
        self._backlogs = 1
        """How many models have so much work that they will share the cores for a while."""
        self._due = False
        self._reminder: asyncio.TimerHandle | None = None

    def submit(
        self, batcher: Batcher, inputs: Tensors, done: Callable[[Result], None], priority: int = 0
    ) -> Job:
        """`done` is called once, later, on the event loop. It must not raise."""
        lane, rows = batcher.place(inputs)
        job = Job(inputs, rows, done)
        self._enlist(batcher, lane, priority or _DEFAULT_PRIORITY, job).append(job)
        return job

    def withdraw(self, batcher: Batcher, job: Job) -> None:
        """Drop a job that nobody waits for any more, and stop its run if that was all of it."""
        job.done = None
        if queue := job.queue:
            job.queue = None
            queue.jobs.remove(job)
            queue.rows -= job.rows
            self._tidy(batcher, queue)
            return
        for run in (*self._runs, *self._strays):
            if run.cancel and job in run.jobs:
                if any(other.done for other in run.jobs):
                    self._loop.call_later(_SUSPICION_SECONDS, run.cancel.request)
                else:
                    run.cancel.request()

    def wait(self, batcher: Batcher, ahead: float) -> float:
        """The seconds until a job would start if so many were ahead of it, running or not."""
        if ahead < self._cores:
            return 0
        cores = min(self._cores / self._backlogs, self._streams(batcher))
        return (ahead - self._cores) * batcher.seconds_per_job / cores

    def run_now(self, batcher: Batcher, lane: Lane, inputs: Tensors, rows: int) -> Tensors:
        """Run no more than the lane's cheap rows, on the loop."""
        started = monotonic()
        outputs = batcher.engine.run(inputs)
        _learn_cheap_rows(batcher, lane, rows, monotonic() - started)
        return outputs

    def _enlist(self, batcher: Batcher, lane: Lane, priority: int, job: Job) -> deque[Job]:
        """Count a job into its queue, and return where it is to be put."""
        queue = batcher.queues.get((lane, priority))
        if queue is None:
            if not batcher.queues:
                self._waiting[batcher] = None
                # Time spent idle earns no credit.
                batcher.seconds_spent = max(batcher.seconds_spent, self._seconds_spent)
            queue = batcher.queues[lane, priority] = Queue(lane, priority)
        job.queue = queue
        queue.rows += job.rows
        if not self._due:
            self._tick_soon()
        return queue.jobs

    def _tidy(self, batcher: Batcher, queue: Queue) -> None:
        if not queue.jobs:
            del batcher.queues[queue.lane, queue.priority]
            if not batcher.queues:
                del self._waiting[batcher]

    def _take(self, batcher: Batcher, queue: Queue, most_rows: int) -> _Run:
        run = _Run(batcher, queue, *queue.take(most_rows))
        # To the back, so that shapes take turns.
        key = queue.lane, queue.priority
        batcher.queues[key] = batcher.queues.pop(key)
        self._tidy(batcher, queue)
        return run

    def _tick_soon(self) -> None:
        # Not at once: the other requests that arrive in this tick can still join.
        self._due = True
        self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._due = False
        turns = deque(self._waiting)
        until = monotonic() + _TICK_SECONDS
        while turns and monotonic() < until:
            batcher = turns.popleft()
            cheap = [queue for queue in batcher.queues.values() if _is_cheap(queue)]
            if cheap and batcher.engine.loaded:
                queue = min(cheap, key=_priority)
                run = self._take(batcher, queue, queue.lane.cheap_rows)
                run.execute()
                _learn(run)
                self._answer(run)
                if batcher.queues:
                    turns.append(batcher)
        if self._waiting:
            self._start_runs()
        if turns and not self._due:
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
                delay = self._runs[-1].started + _PATIENCE_SECONDS * (1 + extra) - monotonic()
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
        queue = min(batcher.queues.values(), key=_priority)
        run = self._take(batcher, queue, self._share(batcher, queue))
        quiet = not (self._waiting or self._strays) and len(self._runs) <= self._cores // 4
        run.spread = quiet and (queue.lane.seconds_per_row or 0) * run.rows > _INLINE_SECONDS
        run.cancel = Cancel()
        self._seconds_spent = batcher.seconds_spent
        self._runs.append(run)
        batcher.running += 1
        queue.lane.running_rows += run.rows
        self._threads.submit(self._run_on_thread, run)
        if not batcher.info.steady and batcher.info.streams is None:
            self._watch(run)

    def _watch(self, run: _Run) -> None:
        least = _STRAY_SECONDS if self._may_stray(run.batcher) else _PUT_OFF_SECONDS
        delay = max(least, _STRAY_FACTOR * run.batcher.seconds_per_job * len(run.jobs))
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
        elif run.cancel and _needs_places(batcher):
            run.put_off = True
            run.cancel.request()
        else:
            self._watch(run)

    def _share(self, batcher: Batcher, queue: Queue) -> int:
        """The rows that one run should take."""
        lane = queue.lane
        if lane.seconds_per_row is None:
            return 1
        even = math.ceil((queue.rows + lane.running_rows) / self._streams(batcher))
        least, most = (int(s / lane.seconds_per_row) for s in (_SPLIT_SECONDS, _BATCH_SECONDS))
        return min(max(even, least), most, lane.most_rows or most)

    def _run_on_thread(self, run: _Run) -> None:
        run.execute()
        self._loop.call_soon_threadsafe(self._finish, run)

    def _finish(self, run: _Run) -> None:
        if run.watch:
            run.watch.cancel()
            run.watch = None
        if run in self._strays:
            self._strays.remove(run)
            run.batcher.strays -= 1
        else:
            self._runs.remove(run)
            run.batcher.running -= 1
        run.batcher.seconds_spent += min(run.ended - run.started, _MOST_CHARGE_SECONDS)
        run.queue.lane.running_rows -= run.rows
        _learn(run)
        self._backlogs = sum(map(_has_backlog, self._waiting)) or 1
        # The core gets its next batch before the loop spends time on this one's answers.
        self._start_runs()
        self._answer(run)

    def _answer(self, run: _Run) -> None:
        jobs, outcome = run.jobs, run.outcome
        # An error's traceback leads back to the run.
        run.outcome = []
        if isinstance(outcome, list):
            next((job for job in jobs if job.done), jobs[0]).batch_rows = run.rows
            for job, outputs in zip(jobs, outcome, strict=True):
                job.started, job.ended = run.started, run.ended
                _complete(job, outputs)
        elif isinstance(outcome, DeviceLost | NotReady) or (len(jobs) == 1 and not run.put_off):
            for job in jobs:
                _complete(job, outcome)
        else:
            priority = _LAST_PRIORITY if len(jobs) == 1 else run.queue.priority
            for job in reversed(jobs):
                if job.done:
                    job.alone = True
                    self._enlist(run.batcher, run.queue.lane, priority, job).appendleft(job)

    def _wake(self, batcher: Batcher) -> None:
        def woken(loading: asyncio.Future[None]) -> None:
            self._waking.remove(batcher)
            if isinstance(error := loading.exception(), Exception):
                for queue in list(batcher.queues.values()):
                    while queue.jobs:
                        for job in self._take(batcher, queue, queue.rows).jobs:
                            _complete(job, error)
            self._start_runs()

        self._waking.add(batcher)
        asyncio.wrap_future(batcher.engine.wake()).add_done_callback(woken)


def _priority(queue: Queue) -> int:
    return queue.priority


def _is_cheap(queue: Queue) -> bool:
    return queue.jobs[0].rows <= queue.lane.cheap_rows


def _needs_places(batcher: Batcher) -> bool:
    """Whether to stop long runs. Not before the usual is known, or at the cost of a child."""
    waiting = any(queue.priority < _LAST_PRIORITY for queue in batcher.queues.values())
    return waiting and batcher.seconds_per_job > 0 and not batcher.info.confined


def _has_backlog(batcher: Batcher) -> bool:
    jobs = sum(len(queue.jobs) for queue in batcher.queues.values())
    return jobs * batcher.seconds_per_job > _BACKLOG_SECONDS


def _complete(job: Job, result: Result) -> None:
    if done := job.done:
        job.done = None
        done(result)


def _learn(run: _Run) -> None:
    # A run that failed may have stopped early, and shows nothing about the cost.
    if isinstance(run.outcome, Exception):
        return
    batcher, lane, info = run.batcher, run.queue.lane, run.batcher.info
    wall = run.ended - run.started
    latest = wall / len(run.jobs)
    # One freak of a request must not make the queue look full for those that follow.
    usual = min(batcher.seconds_per_job or latest, 8 * latest)
    batcher.seconds_per_job = usual + (min(latest, 8 * usual) - usual) / 8
    # Waiting for the interpreter lock says nothing about the model, so CPU time is the better
    # measure. It sees nothing of a run on a GPU, in a child, or on a runtime's own threads.
    on_this_thread = info.steady and info.device == "cpu" and info.runtime == ort.NAME
    seconds = max(run.cpu_seconds if on_this_thread else wall, 1e-6)
    lane.seconds_per_row = seconds / run.rows
    if not run.spread:
        _learn_cheap_rows(batcher, lane, run.rows, seconds)


def _learn_cheap_rows(batcher: Batcher, lane: Lane, rows: int, seconds: float) -> None:
    if 0 < seconds < _INLINE_SECONDS and batcher.info.steady and batcher.info.device == "cpu":
        # Rows are independent, so twice as many cost twice as much at most.
        lane.cheap_rows = max(lane.cheap_rows, int(rows * _INLINE_SECONDS / seconds))
