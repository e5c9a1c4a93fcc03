"""Takes one job after another, and sees to it that each ends in the right way."""

import logging
import select
import threading
import time
from contextlib import suppress
from typing import NoReturn

from tensorkiln.compiler.job import ENTRY
from tensorkiln.documents import Problem
from tensorkiln.errors import CompileLimit, KilnError, StorageFull, Unavailable
from tensorkiln.runtimes.target import Target
from tensorkiln.sandbox.launcher import Sandbox
from tensorkiln.sandbox.zygote import Abandoned
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, bell
from tensorkiln.store.jobs import LEASE_SECONDS, Claimant, Job
from tensorkiln.store.outcomes import Failure
from tensorkiln.worker.attempt import Attempt
from tensorkiln.worker.lease import Lease

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
_SWEEP_SECONDS = 3600


class Worker:
    def __init__(self, settings: WorkerSettings, *, replica: bool) -> None:
        self._settings = settings
        self._sandbox = Sandbox(ENTRY, settings.compile_nice)
        if not replica:
            self._sandbox.warm_up()
        self._store = Store(settings)
        self._target = Target.here()
        self._claimant = Claimant(self._target.id, bool(self._target.gpu.model), replica)
        self._sweep_due = 0.0

    def run(self) -> NoReturn:
        ear = self._store.bell.listen()
        if self._claimant.gpu and not self._claimant.replica:
            threading.Thread(target=self._offer_gpu, daemon=True).start()
        while True:
            self._store.bell.hush(ear)
            try:
                if self.work_once():
                    continue
                self._tidy()
            except Unavailable:
                pass  # The store has logged it, and a job that was in hand lapses.
            except StorageFull as error:
                log.error("%s", error)
            select.select([ear], [], [], bell.PATIENCE)

    def work_once(self) -> bool:
        """False if there was no job."""
        if job := self._store.jobs.claim(self._claimant):
            self._work(job)
        return job is not None

    def close(self) -> None:
        self._sandbox.close()

    def _tidy(self) -> None:
        if self._claimant.replica:
            # It seldom builds, so it keeps no compiler in memory.
            self._sandbox.close()
        elif time.monotonic() > self._sweep_due:
            self._sweep_due = time.monotonic() + _SWEEP_SECONDS
            self._store.sweep()
            self._store.jobs.resume_tuning(self._target.id)

    def _work(self, job: Job) -> None:
        jobs = self._store.jobs
        with Lease(jobs, job) as lease:
            try:
                self._settle(lease)
            except Abandoned:
                if lease.gave_way:
                    jobs.release(job)
                else:
                    log.warning("the compile of %s was broken off", job)
            except StorageFull:
                raise  # The catalog cannot even record a failure.
            except Exception:
                # The lease will lapse, and the job be tried again.
                log.exception("the compile of %s broke", job)
            except KeyboardInterrupt:
                with suppress(KilnError):
                    jobs.release(job)
                raise

    def _settle(self, lease: Lease) -> None:
        job = lease.job
        portable, build = job.version.portable, job.version.build
        try:
            if portable and build and not (job.thorough and build.provisional):
                lease.outlast(lambda: self._store.jobs.reuse(job, portable, build))
            elif job.attempts > MAX_ATTEMPTS:
                raise CompileLimit(f"the worker died on this upload {MAX_ATTEMPTS} times")
            else:
                Attempt(self._settings, self._store, self._target, self._sandbox, lease).run()
        except KilnError as error:
            lease.fail(Failure(Problem(**error.document())))

    def _offer_gpu(self) -> NoReturn:
        while True:
            with suppress(Unavailable, StorageFull):
                self._store.jobs.offer_gpu(self._target.id)
            time.sleep(LEASE_SECONDS / 3)
