"""One engine's waiting requests: it makes batches of them, and learns what they cost."""

from collections import deque
from time import monotonic

from tensorkiln.runtimes import ort
from tensorkiln.serving.batch import LAST_PRIORITY, Batch, Job
from tensorkiln.serving.engines.managed import ManagedEngine
from tensorkiln.serving.groups import INLINE_SECONDS, ShapeGroup, ShapeGroups
from tensorkiln.tensors import Tensors

# One freak of a request must not make the queue look full for those that follow.
_MOST_SURPRISE, _SMOOTHING = 8, 8


class _Queue:
    """The waiting jobs of one group and one priority, oldest first."""

    def __init__(self, group: ShapeGroup, priority: int) -> None:
        self.group, self.priority = group, priority
        self.jobs: deque[Job] = deque()
        self.rows = 0

    def take(self, most_rows: int) -> Batch:
        """The oldest job, with as many of the next as fit."""
        jobs = self.jobs
        taken = [jobs.popleft()]
        rows = taken[0].rows
        if self.group.merges and not taken[0].alone:
            while jobs and rows + jobs[0].rows <= most_rows:
                rows += jobs[0].rows
                taken.append(jobs.popleft())
        self.rows -= rows
        return Batch(self.group, taken, rows)


class Batcher:
    """It belongs to the event loop. When its batches run is up to the scheduler."""

    def __init__(self, engine: ManagedEngine) -> None:
        self.engine, self.info = engine, engine.info
        self.groups = ShapeGroups(engine.info, engine.signature)
        self.seconds_per_job = 0.0
        """The usual cost, or 0 before the first answer."""
        self.running = self.strays = 0
        self.seconds_spent = 0.0
        self._queues: dict[tuple[ShapeGroup, int], _Queue] = {}
        """Exactly those that hold jobs, in the order of their turns."""

    @property
    def has_jobs(self) -> bool:
        return bool(self._queues)

    @property
    def has_fresh_jobs(self) -> bool:
        """Some that have not been put off."""
        return any(priority < LAST_PRIORITY for _, priority in self._queues)

    @property
    def seconds_queued(self) -> float:
        return self.seconds_per_job * sum(len(queue.jobs) for queue in self._queues.values())

    def add(self, job: Job, *, first: bool = False) -> None:
        key = job.group, job.priority
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue(*key))
        queue.rows += job.rows
        if first:
            queue.jobs.appendleft(job)
        else:
            queue.jobs.append(job)

    def remove(self, job: Job) -> bool:
        """False if it is not waiting."""
        key = job.group, job.priority
        try:
            (queue := self._queues[key]).jobs.remove(job)
        except (KeyError, ValueError):
            return False
        queue.rows -= job.rows
        if not queue.jobs:
            del self._queues[key]
        return True

    def take(self, streams: int) -> Batch:
        queue = min(self._queues.values(), key=_priority)
        return self._take(queue, queue.group.share(queue.rows, streams))

    def take_inline(self) -> Batch | None:
        """A batch that is cheap enough for the event loop, if there is one."""
        cheap = [q for q in self._queues.values() if q.jobs[0].rows <= q.group.inline_rows]
        if not (cheap and self.engine.loaded):
            return None
        queue = min(cheap, key=_priority)
        return self._take(queue, queue.group.inline_rows)

    def take_all(self) -> list[Job]:
        queues, self._queues = self._queues, {}
        return [job for queue in queues.values() for job in queue.jobs]

    def run_inline(self, group: ShapeGroup, inputs: Tensors, rows: int) -> Tensors:
        """Run at once what is merged already, and within the group's `inline_rows`."""
        started = monotonic()
        outputs = self.engine.run(inputs)
        self._learn_inline_rows(group, rows, monotonic() - started)
        return outputs

    def learn(self, batch: Batch) -> None:
        # A run that failed may have stopped early, and shows nothing about the cost.
        if isinstance(batch.outcome, Exception):
            return
        wall, info = batch.ended - batch.started, self.info
        latest = wall / len(batch.jobs)
        usual = min(self.seconds_per_job or latest, _MOST_SURPRISE * latest)
        self.seconds_per_job = usual + (min(latest, _MOST_SURPRISE * usual) - usual) / _SMOOTHING
        # Waiting for the interpreter lock says nothing about the model, so CPU time is the better
        # measure. It sees nothing of a run on a GPU, in a child, or on a runtime's own threads.
        on_this_thread = info.steady and info.device == "cpu" and info.runtime == ort.NAME
        seconds = max(batch.cpu_seconds if on_this_thread else wall, 1e-6)
        batch.group.seconds_per_row = seconds / batch.rows
        if not batch.spread:
            self._learn_inline_rows(batch.group, batch.rows, seconds)

    def _take(self, queue: _Queue, most_rows: int) -> Batch:
        batch, key = queue.take(most_rows), (queue.group, queue.priority)
        del self._queues[key]
        if queue.jobs:
            # At the back, so that shapes take turns.
            self._queues[key] = queue
        return batch

    def _learn_inline_rows(self, group: ShapeGroup, rows: int, seconds: float) -> None:
        if 0 < seconds < INLINE_SECONDS and self.info.steady and self.info.device == "cpu":
            # Rows are independent, so twice as many cost twice as much at most.
            group.inline_rows = max(group.inline_rows, int(rows * INLINE_SECONDS / seconds))


def _priority(queue: _Queue) -> int:
    return queue.priority
