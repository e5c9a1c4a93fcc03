"""Requests that share one run of an engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import TypeAlias

import msgspec
import numpy as np

from tensorkiln.errors import DeviceLost, InferenceFailed, NotReady
from tensorkiln.runtimes.engine import Cancel, Engine
from tensorkiln.serving.groups import ShapeGroup
from tensorkiln.tensors import Tensors

Result: TypeAlias = Tensors | Exception

DEFAULT_PRIORITY, LAST_PRIORITY = 2, 2**63


class Job(msgspec.Struct, eq=False):
    """One request's part in a batch."""

    inputs: Tensors
    group: ShapeGroup
    rows: int
    priority: int
    done: Callable[[Result], None] | None
    """None once it has been called, or the job withdrawn."""
    alone: bool = False
    """It was in a batch that went wrong, and may be why."""
    started: float = 0
    ended: float = 0
    batch_rows: int = 0
    """The size of its batch, in just one job of each batch."""

    def complete(self, result: Result) -> None:
        if done := self.done:
            self.done = None
            done(result)


@dataclass(slots=True, eq=False)
class Batch:
    group: ShapeGroup
    jobs: list[Job]
    rows: int
    spread: bool = False
    put_off: bool = False
    """It was stopped to make way for others, and has not failed."""
    started: float = field(default_factory=monotonic)
    ended: float = 0
    cpu_seconds: float = 0
    outcome: list[Tensors] | Exception = field(default_factory=list)

    def run(self, engine: Engine, cancel: Cancel | None = None) -> None:
        """Any thread may call this. It sets `outcome`, and does not raise."""
        self.started, before = monotonic(), thread_time()
        try:
            if len(self.jobs) == 1:
                self.outcome = [engine.run(self.jobs[0].inputs, spread=self.spread, cancel=cancel)]
            else:
                outputs = engine.run(self._merged(), spread=self.spread, cancel=cancel)
                self.outcome = self._split(outputs)
        except Exception as error:
            self.outcome = error
        self.cpu_seconds, self.ended = thread_time() - before, monotonic()

    def answer(self) -> list[Job]:
        """Give the jobs their results. Return those to try again: they may not be at fault."""
        jobs, outcome = self.jobs, self.outcome
        # An error's traceback leads back to the batch.
        self.outcome = []
        if isinstance(outcome, list):
            next((job for job in jobs if job.done), jobs[0]).batch_rows = self.rows
            for job, outputs in zip(jobs, outcome, strict=True):
                job.started, job.ended = self.started, self.ended
                job.complete(outputs)
        elif isinstance(outcome, DeviceLost | NotReady):
            for job in jobs:
                job.complete(outcome)
        elif len(jobs) > 1:
            for job in jobs:
                job.alone = True
        elif self.put_off:
            jobs[0].alone, jobs[0].priority = True, LAST_PRIORITY
        else:
            jobs[0].complete(outcome)
        return [job for job in jobs if job.done]

    def _merged(self) -> Tensors:
        jobs = self.jobs
        return {name: np.concatenate([job.inputs[name] for job in jobs]) for name in jobs[0].inputs}

    def _split(self, outputs: Tensors) -> list[Tensors]:
        if any(len(array) != self.rows for array in outputs.values()):
            raise InferenceFailed("an output does not have a row for each row of the inputs")
        results, start = [], 0
        for job in self.jobs:
            end = start + job.rows
            results.append({name: array[start:end] for name, array in outputs.items()})
            start = end
        return results
