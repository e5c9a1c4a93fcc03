"""The compile report. It is stored as JSON, under the same rule as `documents`."""

from pydantic import BaseModel


class Stage(BaseModel):
    name: str
    seconds: float


class Fusion(BaseModel):
    ops: list[str]
    into: str
    count: int


class Pass(BaseModel):
    name: str
    nodes_before: int
    nodes_after: int
    removed: dict[str, int] = {}
    added: dict[str, int] = {}
    """Both are the net change in the number of nodes, by op type."""
    fused: list[Fusion] = []


class OpTime(BaseModel):
    op: str
    provider: str
    calls: int
    seconds: float
    share: float


class Profile(BaseModel):
    """One warm run of the chosen engine."""

    inputs: str
    seconds: float
    ops: list[OpTime]
    """The slowest first. The time of a control-flow op leaves out that of its body."""


class Verification(BaseModel):
    reference: str
    inputs: str
    """`generated`, `samples`, `samples+generated` or `none`."""
    cases: int
    error: float | None
    tolerance: float | None = None
    """Set if precision was lowered. `cases` and `error` are then those of samples alone."""
    agreement: float | None = None
    skipped: str | None = None
    """Why nothing could be compared, in which case nothing was optimized."""


class Candidate(BaseModel):
    name: str
    runtime: str
    precision: str
    items_per_second: float | None = None
    """On all cores or the GPU, at the best batch size."""
    latency_ms: float | None = None
    """Of one item, on one core or the GPU."""
    error: float | None = None
    agreement: float | None = None
    """The share of samples whose highest score is in the same column as the original's."""
    chosen: bool = False
    rejected: str | None = None


class Report(BaseModel):
    stages: list[Stage] = []
    passes: list[Pass] = []
    verification: Verification | None = None
    candidates: list[Candidate] = []
    profile: Profile | None = None
    confinement: list[str] = []
    training_bytes_dropped: int = 0
    """Optimizer state that the upload holds and the engine does not."""
