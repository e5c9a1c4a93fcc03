"""Takes one job after another, and sees to it that each ends in the right way."""

import logging
import select
import threading
import time
from contextlib import ExitStack, closing, suppress
from typing import NoReturn

from tensorkiln.compiler.job import ENTRY
from tensorkiln.documents import Problem
from tensorkiln.errors import CompileLimit, KilnError, StorageFull, Unavailable
from tensorkiln.runtimes.target import Target
from tensorkiln.sandbox.launcher import Abandoned, Sandbox
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, bell
from tensorkiln.store.jobs import LEASE_SECONDS, Claimant, Job
from tensorkiln.worker.attempt import Attempt, label_of, log_failure
from tensorkiln.worker.lease import Lease

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
_SWEEP_SECONDS = 3600


class Worker:
    def __init__(self, settings: WorkerSettings, *, replica: bool) -> None:
        self._settings = settings
        # A replica seldom builds, so it keeps no compiler in memory.
        self._sandbox = None if replica else Sandbox(ENTRY, settings.compile_nice)
        self._store = Store(settings)
        self._target = Target.here()
        self._claimant = Claimant(self._target.id, bool(self._target.gpu.model), replica)

    def run(self) -> NoReturn:
        ear, sweep_due = self._store.bell.listen(), 0.0
        if self._claimant.gpu and not self._claimant.replica:
            threading.Thread(target=self._offer_gpu, daemon=True).start()
        while True:
            self._store.bell.hush(ear)
            try:
                if self.work_once():
                    continue
                if not self._claimant.replica and time.monotonic() > sweep_due:
                    sweep_due = time.monotonic() + _SWEEP_SECONDS
                    self._store.catalog.sweep()
                    self._store.jobs.sweep()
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
        if self._sandbox:
            self._sandbox.close()

    def _work(self, job: Job) -> None:
        jobs = self._store.jobs
        with Lease(jobs, job, self._claimant) as lease:
            try:
                self._settle(job, lease)
            except Abandoned:
                if lease.gave_way:
                    jobs.release(job)
                else:
                    log.warning("the compile of %s was broken off", label_of(job))
            except StorageFull:
                raise  # The catalog cannot even record a failure.
            except Exception:
                # The lease will lapse, and the job be tried again.
                log.exception("the compile of %s broke", label_of(job))
            except KeyboardInterrupt:
                with suppress(KilnError):
                    jobs.release(job)
                raise

    def _settle(self, job: Job, lease: Lease) -> None:
        jobs, portable, build = self._store.jobs, job.version.portable, job.version.build
        try:
            if portable and build and not (job.thorough and build.provisional):
                lease.outlast(lambda: jobs.reuse(job, portable, build))
            elif job.attempts > MAX_ATTEMPTS:
                raise CompileLimit(f"the worker died on this upload {MAX_ATTEMPTS} times")
            else:
                self._compile(job, lease)
        except KilnError as error:
            problem = Problem(**error.document())
            log_failure(job, problem)
            lease.outlast(lambda: jobs.fail(job, problem))

    def _compile(self, job: Job, lease: Lease) -> None:
        with ExitStack() as stack:
            sandbox = self._sandbox
            # Breaking off a job restarts its sandbox, which the upload that it made way for needs.
            if sandbox is None or job.thorough:
                sandbox = stack.enter_context(closing(Sandbox(ENTRY, self._settings.compile_nice)))
            Attempt(self._settings, self._store, self._target, sandbox, job, lease).run()

    def _offer_gpu(self) -> NoReturn:
        while True:
            with suppress(Unavailable, StorageFull):
                self._store.jobs.offer_gpu(self._target.id)
            time.sleep(LEASE_SECONDS / 3)
