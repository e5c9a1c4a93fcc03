"""What `GET M/optimizer` answers. It is stored as JSON, under the same rule as `documents`."""

from pydantic import BaseModel, Field

from tensorkiln.documents import digest_of

DOCUMENT_FILE, TENSORS_FILE = "optimizer.json", "optimizer.npz"

UNKNOWN = "unknown"


class Hyperparameter(BaseModel):
    name: str
    kind: str
    parameter: str | None = Field(description="The weight that it is for; null if not just one")
    value: bool | int | float | str | None = Field(description="Null if given only at run time")


class Histogram(BaseModel):
    edges: list[float]
    counts: list[int]


class Statistics(BaseModel):
    """All but `non_finite` are over the finite values."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    non_finite: int | None = None
    histogram: Histogram | None = None


class Description(BaseModel):
    name: str
    kind: str
    parameter: str | None = Field(description="The weight that it belongs to")
    datatype: str | None
    shape: tuple[int, ...] | None
    stored: bool = Field(description="False if the file declares it but has no values for it")
    bytes: int


class StateTensor(Statistics, Description):
    pass


class OptimizerState(BaseModel):
    optimizer: str | None = None
    step: int | None = None
    state_bytes: int = 0
    hyperparameters: list[Hyperparameter] = []
    state: list[StateTensor] = []
    accumulators: list[StateTensor] = []
    notes: list[str] = Field([], description="What could not be read, and what was left out")


def member_of(tensor: str) -> str:
    """Its name in `TENSORS_FILE`. A zip cannot hold every name that a model can."""
    return f"{digest_of(tensor)}.npy"
