"""What the worker and the confined child tell each other. It is data, never pickle."""

from pydantic import BaseModel

from tensorkiln.documents import Build, Device, Options, Part, Portable, Problem, UploadLimits
from tensorkiln.report import Report

ENTRY = "tensorkiln.compiler.entry:main"

# In the child's read-only folder, beside each part under its SHA-256.
TASK_FILE = "task.json"
# In its writable folder.
OUTCOME_FILE, STAGE_FILE = "outcome.json", "stage"
PORTABLE_FOLDER, ENGINE_FOLDER = "portable", "engine"
# Files to be looked at. Those of the import are kept even if the compile then fails.
IMPORT_ARTEFACTS, BUILD_ARTEFACTS = "import-artefacts", "build-artefacts"

_MOST_CRASHES = 8
_DISPENSABLE = ("inspect", "trial", "convert", "profile", "batching", "tune")


class Task(BaseModel):
    parts: list[Part]
    portable: Portable | None = None
    """Build from this and not from the upload. Its files lie beside the parts, by name."""
    thorough: bool = False
    """Nobody is waiting, so every candidate is tried."""
    options: Options
    device: Device
    cores: int
    limits: UploadLimits
    allow_unconfined: bool
    crashed: list[str] = []
    """The stage at which each earlier child died. This one does without that much."""

    def can_retry_after(self, stage: str) -> bool:
        """A crash may be down to made-up inputs, a converter or an optimizer, not the model."""
        if stage in ("optimize", "verify"):
            return len(self.crashed) < _MOST_CRASHES
        return stage in _DISPENSABLE and stage not in self.crashed


class Outcome(BaseModel):
    """Either a problem, or a portable model and its build."""

    format: str | None = None
    problem: Problem | None = None
    report: Report | None = None
    portable: Portable | None = None
    build: Build | None = None
