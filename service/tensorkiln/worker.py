"""The compile worker: claim a job, compile it in the sandbox, publish the result."""

import logging
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorkiln.compiler import job as contract
from tensorkiln.compiler.job import Outcome, Task
from tensorkiln.documents import Problem
from tensorkiln.errors import CompileLimit, InvalidModel, KilnError
from tensorkiln.runtimes.target import Target
from tensorkiln.sandbox.child import LOG_FILE, Order
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.sandbox.launcher import Abandoned, Sandbox
from tensorkiln.sandbox.zygote import Exit
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, bell
from tensorkiln.store.blobs import Damaged, Staged, names_of
from tensorkiln.store.jobs import Job

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 3
# Far more often than the lease needs, because each renewal also reports progress.
_RENEW_SECONDS = 0.5


def run_worker(settings: WorkerSettings) -> None:
    """Work until SIGTERM or SIGINT, and then hand back the job in progress."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sandbox = Sandbox(contract.ENTRY)
    try:
        Worker(settings, Store(settings.data_dir), sandbox).run()
    except KeyboardInterrupt:
        pass
    finally:
        sandbox.close()


class Worker:
    def __init__(self, settings: WorkerSettings, store: Store, sandbox: Sandbox) -> None:
        self._settings = settings
        self._store = store
        self._sandbox = sandbox
        self._target = Target.here()
        self._folder: Path | None = None

    def run(self) -> None:
        ear = self._store.bell.listen()
        self._store.catalog.sweep()
        while True:
            self._store.bell.hush(ear)
            if job := self._store.jobs.claim(self._target.id):
                self._work(job)
            else:
                select.select([ear], [], [], bell.PATIENCE)

    def _work(self, job: Job) -> None:
        jobs, version = self._store.jobs, job.version
        try:
            with self._lease(job) as lost:
                if version.portable and version.build:
                    jobs.reuse(job, version.portable)
                elif job.attempts > MAX_ATTEMPTS:
                    raise CompileLimit(f"the worker died on this upload {MAX_ATTEMPTS} times")
                else:
                    self._compile(job, lost)
        except KilnError as error:
            _log_failure(job, str(error))
            jobs.fail(job, Problem(**error.document()))
        except Abandoned:
            log.warning("the compile of %s version %s was broken off", version.name, version.number)
        except Exception:
            # The lease will lapse, and the job be tried again.
            log.exception("the compile of %s version %s broke", version.name, version.number)
        except KeyboardInterrupt:
            jobs.release(job)
            raise

    @contextmanager
    def _lease(self, job: Job) -> Iterator[threading.Event]:
        """Keep the lease alive. The event is set if it is lost all the same."""
        lost, done = threading.Event(), threading.Event()

        def renew() -> None:
            while not done.wait(_RENEW_SECONDS):
                if not self._store.jobs.renew(job, self._progress()):
                    break
            lost.set()

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield lost
        finally:
            done.set()

    def _compile(self, job: Job, lost: threading.Event) -> None:
        version, blobs = job.version, self._store.blobs
        task = Task(
            parts=version.parts,
            options=version.options,
            device=self._target.device_for(version.options),
            cores=self._target.cores,
            expansion_limit=self._settings.max_upload,
            allow_unconfined=self._settings.allow_unconfined,
        )
        try:
            with blobs.checkout({part.sha256: part.sha256 for part in task.parts}) as source:
                while True:
                    (source / contract.TASK_FILE).write_text(task.model_dump_json())
                    with blobs.scratch() as folder:
                        ending = self._run_child(task, source, Path(folder), lost)
                        if ending.code == 0:
                            self._publish(job, Path(folder))
                            return
                        stage = self._progress() or "import"
                    if not task.can_retry_after(stage):
                        break
                    task.crashed.append(stage)
        except Damaged as error:
            raise InvalidModel(
                f"the stored upload is unusable ({error}); upload it again"
            ) from None
        how = signal.Signals(-ending.code).name if ending.code < 0 else "see the server's log"
        raise InvalidModel(f"the model crashed the process, at the stage {stage!r} ({how})")

    def _run_child(self, task: Task, source: Path, folder: Path, lost: threading.Event) -> Exit:
        seconds, memory = self._settings.compile_timeout, self._settings.compile_memory
        order = Order(str(source), str(folder), seconds, int(memory), gpu=task.device == "cuda")
        self._folder = folder
        ending = self._sandbox.run(order, lost)
        if ending.exceeded == "time":
            raise CompileLimit(f"the compile took over {seconds:g} s; raise --compile-timeout")
        if ending.exceeded == "memory":
            raise CompileLimit(
                f"the compile took over {memory.human_readable()}; raise --compile-memory"
            )
        if ending.code:
            log.warning("a compile ended with %s: %r", ending.code, _tail(folder / LOG_FILE, 4000))
        return ending

    def _publish(self, job: Job, folder: Path) -> None:
        outcome = Outcome.model_validate_json((folder / contract.OUTCOME_FILE).read_bytes())
        portable, build = outcome.portable, outcome.build
        imported = self._stage(folder / contract.IMPORT_ARTEFACTS)
        if portable is None or build is None:
            assert outcome.problem
            _log_failure(job, outcome.problem.error)
            self._store.jobs.fail(job, outcome.problem, outcome.format, outcome.report, imported)
            return
        others = (contract.PORTABLE_FOLDER, contract.ENGINE_FOLDER, contract.BUILD_ARTEFACTS)
        model, engine, built = (self._stage(folder / name) for name in others)
        portable.files, portable.artefacts = names_of(model), names_of(imported)
        build.files, build.artefacts = names_of(engine or model), names_of(built)
        self._store.jobs.publish(job, portable, build, [*model, *engine, *imported, *built])
        log.info("%s version %s is ready", job.version.name, job.version.number)
        if not is_complete(build.report.confinement):
            log.warning("this system lacks Landlock or libseccomp, so uploads are not confined")

    def _stage(self, folder: Path) -> list[Staged]:
        if folder.is_symlink():
            raise Damaged(f"{folder.name} is not a folder")
        return [self._store.blobs.stage(path) for path in sorted(folder.glob("*"))]

    def _progress(self) -> str | None:
        if self._folder is not None:
            with suppress(OSError):
                return _tail(self._folder / contract.STAGE_FILE, 20)
        return None


def _log_failure(job: Job, message: str) -> None:
    log.warning("%s version %s failed: %r", job.version.name, job.version.number, message)


def _tail(path: Path, size: int) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")
