"""Reads what the compiler's child wrote, as data that is not to be trusted, and stores it."""

import errno
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.compiler import job as contract
from tensorkiln.compiler.job import Outcome, Task
from tensorkiln.documents import Build, Portable
from tensorkiln.errors import FormatNotInstalled, StorageFull
from tensorkiln.sandbox.child import LOG_FILE
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.sandbox.zygote import Abandoned
from tensorkiln.store import Store, disk
from tensorkiln.store.blobs import Damaged, Staged, names_of
from tensorkiln.store.outcomes import Failure
from tensorkiln.worker.lease import Lease

log = logging.getLogger(__name__)

_LOG_BYTES, _STAGE_BYTES = 4000, 20
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


@dataclass(frozen=True)
class Results:
    """The folder of one child. Only `stage_reached` may be called while that still runs."""

    folder: Path
    store: Store
    lease: Lease

    def stage_reached(self) -> str | None:
        stage = _tail(self.folder / contract.STAGE_FILE, _STAGE_BYTES)
        return stage if stage.isalpha() else None

    def last_output(self) -> str:
        return self._unless_disk_is_full(_tail(self.folder / LOG_FILE, _LOG_BYTES))

    def record(self, task: Task) -> None:
        """End the job as the child's outcome says."""
        job = self.lease.job
        text = self._unless_disk_is_full((self.folder / contract.OUTCOME_FILE).read_text())
        outcome = Outcome.model_validate_json(text)
        if problem := outcome.problem:
            if job.is_rebuild and problem.code == FormatNotInstalled.code:
                raise FormatNotInstalled(problem.error)
            artefacts = [] if job.is_rebuild else self._staged(contract.IMPORT_ARTEFACTS)
            self.lease.fail(Failure(problem, outcome.format, outcome.report, artefacts))
            return
        assert outcome.portable and outcome.build
        if job.thorough and outcome.build.provisional:
            self.lease.outlast(lambda: self.store.jobs.postpone(job))
        else:
            self._publish(task, outcome.portable, outcome.build)

    def _publish(self, task: Task, portable: Portable, build: Build) -> None:
        job = self.lease.job
        engine = self._staged(contract.ENGINE_FOLDER)
        built = self._staged(contract.BUILD_ARTEFACTS)
        # Other targets have engines made from the stored portable model, so a sound one stays.
        fresh = not (task.portable or job.thorough)
        model = self._staged(contract.PORTABLE_FOLDER) if fresh or not engine else []
        imported = self._staged(contract.IMPORT_ARTEFACTS) if fresh else []
        portable.files = task.portable.files if task.portable else names_of(model)
        portable.artefacts = names_of(imported)
        build.files, build.artefacts = names_of(engine) or portable.files, names_of(built)

        files, new = [*model, *engine, *imported, *built], portable if fresh else None
        if not self.lease.outlast(lambda: self.store.jobs.publish(job, new, build, files)):
            raise Abandoned
        log.info("%s %s", job, "has a new engine" if job.is_rebuild else "is ready")
        if not is_complete(build.report.confinement):
            log.warning("this system lacks Landlock or libseccomp, so uploads are not confined")

    def _staged(self, name: str) -> list[Staged]:
        folder, stage = self.folder / name, self.store.blobs.stage
        if folder.is_symlink():
            raise Damaged(f"{name} is not a folder")
        return self.lease.outlast(lambda: [stage(path) for path in sorted(folder.glob("*"))])

    def _unless_disk_is_full(self, said: str) -> str:
        """A full disk looks like a bad model or a bad optimizer, and neither verdict may stay."""
        if disk.is_low(self.folder) or any(words in said for words in _NO_SPACE):
            raise StorageFull(disk.FULL)
        return said


def _tail(path: Path, size: int) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size).decode(errors="replace")
    return ""
