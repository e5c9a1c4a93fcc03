"""Decides when and where batches run, for all models together.

There is no timer. A batch is whatever is waiting when a core comes free, so an idle server adds no
latency and a busy one fills its batches.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tensorkiln.serving.batcher import Batcher, Call, Lane, Result
from tensorkiln.tensors import Tensors

# A run this short costs less on the event loop than it would to hand over.
_INLINE_SECONDS = 0.0003
# Work shorter than this is not split between cores.
_SPLIT_SECONDS = 0.002
# Batches stop growing here: past it they gain nothing and hold up other requests.
_BATCH_SECONDS = 0.1


class Scheduler:
    def __init__(self, cores: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(cores, thread_name_prefix="engine")
        self._cores = self._free = cores
        # Exactly the lanes with waiting calls, in the order of their turns.
        self._turns: deque[Lane] = deque()
        self._due = False

    def submit(self, batcher: Batcher, inputs: Tensors, done: Callable[[Result], None]) -> None:
        """`done` is called once, later, on the event loop. It must not raise."""
        lane, rows = batcher.place(inputs)
        if not lane.calls:
            self._turns.append(lane)
        lane.calls.append((inputs, rows, done))
        lane.waiting_rows += rows
        if not self._due:
            # Not at once: the other requests that arrived in this tick can still join.
            self._due = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._due = False
        for _ in range(len(self._turns)):
            lane = self._turns[0]
            finished = self._run_inline(lane) if lane.cheap_rows else []
            self._turns.popleft()
            if lane.calls:
                self._turns.append(lane)
            for batch, results in finished:
                _deliver(batch, results)
        self._fill_cores()

    def _run_inline(self, lane: Lane) -> list[tuple[list[Call], list[Result]]]:
        # A batch larger than any known to be cheap goes to a free core, which finds out if it is.
        if lane.merges and lane.waiting_rows > lane.cheap_rows and self._free:
            return []
        finished = []
        while lane.calls and lane.calls[0][1] <= lane.cheap_rows:
            batch, _ = lane.take(lane.cheap_rows)
            finished.append((batch, lane.execute(batch, False)))
        return finished

    def _fill_cores(self) -> None:
        while self._free and self._turns:
            lane = self._turns.popleft()
            batch, rows = lane.take(self._share(lane))
            if lane.calls:
                self._turns.append(lane)
            quiet = not self._turns and self._cores - self._free <= self._cores // 4
            spread = quiet and (lane.seconds_per_row or 0) * rows > _INLINE_SECONDS
            self._free -= 1
            lane.running_rows += rows
            self._threads.submit(self._run_on_thread, lane, batch, rows, spread)

    def _share(self, lane: Lane) -> int:
        """The rows that one core should take."""
        if lane.seconds_per_row is None:
            return 1
        even = math.ceil((lane.waiting_rows + lane.running_rows) / self._cores)
        least, most = (int(s / lane.seconds_per_row) for s in (_SPLIT_SECONDS, _BATCH_SECONDS))
        return min(max(even, least), most)

    def _run_on_thread(self, lane: Lane, batch: list[Call], rows: int, spread: bool) -> None:
        # CPU time, since waiting for the interpreter lock says nothing about the model. A GPU run
        # mostly spins, so it counts too.
        start = time.thread_time()
        results = lane.execute(batch, spread)
        seconds = max(time.thread_time() - start, 1e-6)
        self._loop.call_soon_threadsafe(self._finish, lane, batch, rows, results, seconds, spread)

    def _finish(
        self,
        lane: Lane,
        batch: list[Call],
        rows: int,
        results: list[Result],
        seconds: float,
        spread: bool,
    ) -> None:
        self._free += 1
        lane.running_rows -= rows
        # A run that failed may have stopped early, and shows nothing about the cost.
        if not any(isinstance(result, Exception) for result in results):
            lane.seconds_per_row = seconds / rows
            if lane.steady and not spread and seconds < _INLINE_SECONDS:
                lane.cheap_rows = max(lane.cheap_rows, rows)
        self._fill_cores()
        _deliver(batch, results)


def _deliver(batch: list[Call], results: list[Result]) -> None:
    for call, result in zip(batch, results, strict=True):
        call[2](result)
