"""What the worker and the confined child tell each other. It is data, never pickle."""

from pydantic import BaseModel

from tensorkiln.documents import Build, Device, Options, Part, Portable, Problem
from tensorkiln.report import Report

ENTRY = "tensorkiln.compiler.entry:main"

# In the child's read-only folder, beside each part under its SHA-256.
TASK_FILE = "task.json"
# In its writable folder.
OUTCOME_FILE, STAGE_FILE = "outcome.json", "stage"
PORTABLE_FOLDER, ENGINE_FOLDER = "portable", "engine"
# Files to be looked at. Those of the import are kept even if the compile then fails.
IMPORT_ARTEFACTS, BUILD_ARTEFACTS = "import-artefacts", "build-artefacts"


class Task(BaseModel):
    parts: list[Part]
    options: Options
    device: Device
    cores: int
    expansion_limit: int
    allow_unconfined: bool
    cautious: bool = False
    """An earlier child crashed, so make up no inputs and convert and optimize nothing."""


class Outcome(BaseModel):
    """Either a problem, or a portable model and its build."""

    format: str | None = None
    problem: Problem | None = None
    report: Report | None = None
    portable: Portable | None = None
    build: Build | None = None
