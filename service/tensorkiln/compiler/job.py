"""What the worker and the confined child tell each other. It is data, never pickle."""

from pydantic import BaseModel

from tensorkiln.documents import Build, Device, Options, Part, Portable, Problem

ENTRY = "tensorkiln.compiler.entry:main"

# In the child's read-only folder, beside each part under its SHA-256.
TASK_FILE = "task.json"
# In its writable folder.
OUTCOME_FILE, PORTABLE_FOLDER, ENGINE_FOLDER = "outcome.json", "portable", "engine"


class Task(BaseModel):
    parts: list[Part]
    options: Options
    device: Device
    cores: int
    expansion_limit: int
    cautious: bool = False
    """An earlier child crashed, so make up no inputs and optimize nothing."""


class Outcome(BaseModel):
    """Either a problem, or a portable model and its build."""

    format: str | None = None
    problem: Problem | None = None
    portable: Portable | None = None
    build: Build | None = None
