"""Keeps hold of a job while it is worked on."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self, TypeVar

from tensorkiln.errors import StorageFull, Unavailable
from tensorkiln.sandbox.zygote import Abandoned
from tensorkiln.store.jobs import LEASE_SECONDS, Job, Jobs
from tensorkiln.store.outcomes import Failure

log = logging.getLogger(__name__)

T = TypeVar("T")

# After this the job goes back, since the fault may be this worker's alone.
OUTAGE_SECONDS = 60.0
_RENEW_SECONDS = LEASE_SECONDS / 5
_REPORT_SECONDS, _GIVE_WAY_SECONDS, _RETRY_SECONDS = 0.5, 0.1, 0.5


class Lease:
    def __init__(self, jobs: Jobs, job: Job) -> None:
        self._jobs, self.job = jobs, job
        self._done = threading.Event()
        self.stop = threading.Event()
        """Set when the job is lost, or has to give way to a more urgent one."""
        self.gave_way = False
        """The job was broken off through no fault of its own, and is to be handed back."""
        self.progress: Callable[[], str | None] = lambda: None

    def __enter__(self) -> Self:
        threading.Thread(target=self._hold, name="lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def outlast(self, step: Callable[[], T]) -> T:
        """Repeat a step through an outage of the store, which is cheaper than a second compile."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                if not self._jobs.renew(self.job):
                    raise Abandoned
                return step()
            if self.stop.wait(_RETRY_SECONDS):
                raise Abandoned
        self.gave_way = True
        raise Abandoned

    def fail(self, failure: Failure) -> None:
        log.warning("%s failed: %r", self.job, failure.problem.error)
        self.outlast(lambda: self._jobs.fail(self.job, failure))

    def _hold(self) -> None:
        jobs, job = self._jobs, self.job
        renewed, reported = time.monotonic(), None
        while not self._done.wait(_GIVE_WAY_SECONDS if job.thorough else _REPORT_SECONDS):
            with suppress(Unavailable, StorageFull):
                if job.thorough and jobs.urgent_waits(job.claimant):
                    self.gave_way = True
                    break
                if time.monotonic() - renewed > _RENEW_SECONDS:
                    if not jobs.renew(job):
                        break
                    renewed = time.monotonic()
                if not job.is_rebuild and (stage := self.progress()) != reported:
                    jobs.report(job, stage)
                    reported = stage
        self.stop.set()
