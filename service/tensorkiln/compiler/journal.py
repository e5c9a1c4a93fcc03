"""What a compile leaves behind as it goes: its files, its report and word of its stage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorkiln.compiler import job
from tensorkiln.report import Report, Stage


class Journal:
    def __init__(self, folder: Path, confinement: list[str]) -> None:
        self.folder = folder
        self.report = Report(confinement=confinement)
        self._in_a_stage = False
        for name in (job.PORTABLE_FOLDER, job.IMPORT_ARTEFACTS, job.BUILD_ARTEFACTS):
            (folder / name).mkdir()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a block, and tell the worker what to blame for a crash.

        A stage that is entered again adds to its time. One inside another counts as the outer one.
        """
        if self._in_a_stage:
            yield
            return
        stage = next((each for each in self.report.stages if each.name == name), None)
        if stage is None:
            self.report.stages.append(stage := Stage(name=name, seconds=0))
        (self.folder / job.STAGE_FILE).write_text(name)
        start, self._in_a_stage = time.perf_counter(), True
        try:
            yield
        finally:
            self._in_a_stage = False
            stage.seconds = round(stage.seconds + time.perf_counter() - start, 6)
