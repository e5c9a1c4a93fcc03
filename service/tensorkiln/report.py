"""The compile report. It is stored as JSON, under the same rule as `documents`."""

from pydantic import BaseModel


class Stage(BaseModel):
    name: str
    seconds: float


class Pass(BaseModel):
    name: str
    nodes_before: int
    nodes_after: int


class Verification(BaseModel):
    reference: str
    inputs: str
    """`generated`, `samples`, `samples+generated` or `none`."""
    cases: int
    error: float | None
    skipped: str | None = None
    """Why nothing could be compared, in which case nothing was optimized."""


class Candidate(BaseModel):
    name: str
    runtime: str
    precision: str
    items_per_second: float | None = None
    error: float | None = None
    chosen: bool = False
    rejected: str | None = None


class Report(BaseModel):
    stages: list[Stage] = []
    passes: list[Pass] = []
    verification: Verification | None = None
    candidates: list[Candidate] = []
    confinement: list[str] = []
    training_bytes_dropped: int = 0
    """Optimizer state that the upload holds and the engine does not."""
