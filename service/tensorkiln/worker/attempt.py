"""One try at a job: lay out its files, and run the compiler's child on them."""

import logging
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.compiler.job import TASK_FILE, Task
from tensorkiln.documents import MODEL_FILE, Portable, UploadLimits
from tensorkiln.errors import CompileLimit, FormatNotInstalled, InvalidModel
from tensorkiln.runtimes.target import Target
from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.launcher import Sandbox
from tensorkiln.settings import WorkerSettings
from tensorkiln.store import Store, disk
from tensorkiln.store.blobs import Damaged
from tensorkiln.store.jobs import Job
from tensorkiln.worker.lease import Lease
from tensorkiln.worker.results import Results

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attempt:
    settings: WorkerSettings
    store: Store
    target: Target
    sandbox: Sandbox
    lease: Lease

    def run(self) -> None:
        *preferred, last = _origins(self.lease.job)
        for portable in preferred:
            with suppress(Damaged, FormatNotInstalled):
                return self._compile(self._task(portable))
        try:
            return self._compile(self._task(last))
        except Damaged as error:
            raise InvalidModel(
                f"the stored upload is unusable ({error}); upload it again"
            ) from None

    def _task(self, portable: Portable | None) -> Task:
        settings, version = self.settings, self.lease.job.version
        return Task(
            parts=[part for part in version.parts if portable is None or part.role == "samples"],
            portable=portable,
            thorough=self.lease.job.thorough,
            options=version.options,
            device=self.target.device_for(version.options),
            cores=self.target.cores,
            limits=UploadLimits(
                unpacked=settings.max_unpacked or settings.max_upload,
                files=settings.max_files,
                nodes=settings.max_nodes,
                nesting=settings.max_nesting,
            ),
            allow_unconfined=settings.allow_unconfined,
        )

    def _compile(self, task: Task) -> None:
        """After a crash, another child may get by without the stage that caused it."""
        blobs = self.store.blobs
        files = {part.sha256: part.sha256 for part in task.parts}
        files |= task.portable.files if task.portable else {}
        with ExitStack() as stack, disk.reporting_full():
            source = self.lease.outlast(lambda: stack.enter_context(blobs.checkout(files)))
            while True:
                (source / TASK_FILE).write_text(task.model_dump_json())
                with blobs.scratch() as folder:
                    results = Results(Path(folder), self.store, self.lease)
                    if (code := self._run_child(task, source, results)) == 0:
                        return results.record(task)
                    stage = results.stage_reached() or "import"
                if not task.can_retry_after(stage):
                    break
                task.crashed.append(stage)
        how = signal.Signals(-code).name if code < 0 else "see the server's log"
        raise InvalidModel(f"the model crashed the process, at the stage {stage!r} ({how})")

    def _run_child(self, task: Task, source: Path, results: Results) -> int:
        seconds, memory = self.settings.compile_timeout, self.settings.compile_memory
        order = Order(str(source), str(results.folder), int(memory), gpu=task.device == "cuda")
        self.lease.progress = results.stage_reached
        ending = self.sandbox.run(order, seconds, self.lease.stop)
        if ending.exceeded == "time":
            raise CompileLimit(f"the compile took over {seconds:g} s; raise --compile-timeout")
        if ending.exceeded == "memory":
            raise CompileLimit(
                f"the compile took over {memory.human_readable()}; raise --compile-memory"
            )
        output = results.last_output()
        if ending.code:
            log.warning("a compile ended with %s: %r", ending.code, output)
        return ending.code


def _origins(job: Job) -> list[Portable | None]:
    """What to build from, in order of choice. None is the upload, which needs its framework."""
    portable = job.version.portable
    if portable is None or MODEL_FILE not in portable.files:
        return [None]
    # Format 1 kept one signature of a SavedModel, and only the upload tells of the others.
    incomplete = portable.format == "savedmodel" and portable.signature_name is None
    # From the upload, an engine is verified against the source and not at one remove.
    return [None, portable] if job.thorough or incomplete else [portable, None]
