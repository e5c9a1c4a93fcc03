"""One try at a job: lay out its files, run the compiler's child on them, publish what it wrote."""

import errno
import logging
import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

from tensorkiln.compiler import job as contract
from tensorkiln.compiler.job import Outcome, Task
from tensorkiln.documents import MODEL_FILE, Build, Portable, Problem, UploadLimits
from tensorkiln.errors import CompileLimit, FormatNotInstalled, InvalidModel, StorageFull
from tensorkiln.runtimes.target import Target
from tensorkiln.sandbox.child import LOG_FILE, Order
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.sandbox.launcher import Abandoned, Sandbox
from tensorkiln.sandbox.zygote import Exit
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, disk
from tensorkiln.store.blobs import Damaged, Staged, names_of
from tensorkiln.store.jobs import Job
from tensorkiln.worker.lease import Lease

log = logging.getLogger(__name__)

_LOG_BYTES = 4000
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


class Attempt:
    def __init__(
        self,
        settings: WorkerSettings,
        store: Store,
        target: Target,
        sandbox: Sandbox,
        job: Job,
        lease: Lease,
    ) -> None:
        self._settings, self._store, self._target = settings, store, target
        self._sandbox, self._job, self._lease = sandbox, job, lease

    def run(self) -> None:
        *preferred, last = self._origins()
        for portable in preferred:
            with suppress(Damaged, FormatNotInstalled):
                return self._compile(self._task(portable))
        try:
            return self._compile(self._task(last))
        except Damaged as error:
            raise InvalidModel(
                f"the stored upload is unusable ({error}); upload it again"
            ) from None

    def _origins(self) -> list[Portable | None]:
        """What to build from, in order of choice. None is the upload, which needs its framework."""
        portable = self._job.version.portable
        if portable is None or MODEL_FILE not in portable.files:
            return [None]
        # Format 1 kept one signature of a SavedModel, and only the upload tells of the others.
        incomplete = portable.format == "savedmodel" and portable.signature_name is None
        # From the upload, an engine is verified against the source and not at one remove.
        return [None, portable] if self._job.thorough or incomplete else [portable, None]

    def _task(self, portable: Portable | None) -> Task:
        version = self._job.version
        return Task(
            parts=[part for part in version.parts if portable is None or part.role == "samples"],
            portable=portable,
            thorough=self._job.thorough,
            options=version.options,
            device=self._target.device_for(version.options),
            cores=self._target.cores,
            limits=_limits_of(self._settings),
            allow_unconfined=self._settings.allow_unconfined,
        )

    def _compile(self, task: Task) -> None:
        blobs = self._store.blobs
        files = {part.sha256: part.sha256 for part in task.parts}
        files |= task.portable.files if task.portable else {}
        with ExitStack() as stack, disk.reporting_full():
            source = self._lease.outlast(lambda: stack.enter_context(blobs.checkout(files)))
            while True:
                (source / contract.TASK_FILE).write_text(task.model_dump_json())
                with blobs.scratch() as name:
                    ending = self._run_child(task, source, folder := Path(name))
                    if ending.code == 0:
                        return self._conclude(task, folder)
                    stage = _stage_of(folder) or "import"
                if not task.can_retry_after(stage):
                    break
                task.crashed.append(stage)
        how = signal.Signals(-ending.code).name if ending.code < 0 else "see the server's log"
        raise InvalidModel(f"the model crashed the process, at the stage {stage!r} ({how})")

    def _run_child(self, task: Task, source: Path, folder: Path) -> Exit:
        seconds, memory = self._settings.compile_timeout, self._settings.compile_memory
        order = Order(str(source), str(folder), seconds, int(memory), gpu=task.device == "cuda")
        self._lease.progress = lambda: _stage_of(folder)
        ending = self._sandbox.run(order, self._lease.stop)
        if ending.exceeded == "time":
            raise CompileLimit(f"the compile took over {seconds:g} s; raise --compile-timeout")
        if ending.exceeded == "memory":
            raise CompileLimit(
                f"the compile took over {memory.human_readable()}; raise --compile-memory"
            )
        output = _tail(folder / LOG_FILE, _LOG_BYTES)
        _blame_the_disk(folder, output)
        if ending.code:
            log.warning("a compile ended with %s: %r", ending.code, output)
        return ending

    def _conclude(self, task: Task, folder: Path) -> None:
        job, jobs = self._job, self._store.jobs
        text = (folder / contract.OUTCOME_FILE).read_text()
        _blame_the_disk(folder, text)
        outcome = Outcome.model_validate_json(text)
        if problem := outcome.problem:
            ready = job.version.state == "ready"
            if ready and problem.code == FormatNotInstalled.code:
                raise FormatNotInstalled(problem.error)
            log_failure(job, problem)
            kept = [] if ready else self._stage(folder / contract.IMPORT_ARTEFACTS)
            self._lease.outlast(
                lambda: jobs.fail(job, problem, outcome.format, outcome.report, kept)
            )
            return
        assert outcome.portable and outcome.build
        if job.thorough and outcome.build.provisional:
            self._lease.outlast(lambda: jobs.postpone(job))
        else:
            self._publish(task, outcome.portable, outcome.build, folder)

    def _publish(self, task: Task, portable: Portable, build: Build, folder: Path) -> None:
        job, version = self._job, self._job.version
        engine = self._stage(folder / contract.ENGINE_FOLDER)
        built = self._stage(folder / contract.BUILD_ARTEFACTS)
        # Other targets have engines made from the stored portable model, so a sound one stays.
        fresh = not (task.portable or job.thorough)
        model = self._stage(folder / contract.PORTABLE_FOLDER) if fresh or not engine else []
        imported = self._stage(folder / contract.IMPORT_ARTEFACTS) if fresh else []
        portable.files = task.portable.files if task.portable else names_of(model)
        portable.artefacts = names_of(imported)
        build.files, build.artefacts = names_of(engine) or portable.files, names_of(built)

        files, new = [*model, *engine, *imported, *built], portable if fresh else None
        if not self._lease.outlast(lambda: self._store.jobs.publish(job, new, build, files)):
            raise Abandoned
        news = "has a new engine" if version.state == "ready" else "is ready"
        log.info("%s %s", label_of(job), news)
        if not is_complete(build.report.confinement):
            log.warning("this system lacks Landlock or libseccomp, so uploads are not confined")

    def _stage(self, folder: Path) -> list[Staged]:
        if folder.is_symlink():
            raise Damaged(f"{folder.name} is not a folder")
        stage = self._store.blobs.stage
        return self._lease.outlast(lambda: [stage(path) for path in sorted(folder.glob("*"))])


def log_failure(job: Job, problem: Problem) -> None:
    log.warning("%s failed: %r", label_of(job), problem.error)


def label_of(job: Job) -> str:
    version = job.version
    signature = "" if version.extra is None else f" (signature {version.extra!r})"
    return f"{version.name} version {version.number}{signature}"


def _limits_of(settings: WorkerSettings) -> UploadLimits:
    return UploadLimits(
        unpacked=settings.max_unpacked or settings.max_upload,
        files=settings.max_files,
        nodes=settings.max_nodes,
        nesting=settings.max_nesting,
    )


def _blame_the_disk(folder: Path, said: str) -> None:
    """A full disk looks like a bad model or a bad optimizer, and neither verdict may be kept."""
    if disk.is_low(folder) or any(words in said for words in _NO_SPACE):
        raise StorageFull(disk.FULL)


def _stage_of(folder: Path) -> str | None:
    stage = _tail(folder / contract.STAGE_FILE, 20)
    return stage if stage.isalpha() else None


def _tail(path: Path, size: int) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")
    return ""
