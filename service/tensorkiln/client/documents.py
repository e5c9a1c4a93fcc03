"""The types of what a server sends. They stay plain JSON, so a newer server's fields come too."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

Weights: TypeAlias = dict[str, float]
"""The share of an alias's requests that each version gets."""


class UploadOptions(TypedDict, total=False):
    promote: bool
    device: str
    optimize: Literal["none", "basic", "all"]
    tolerance: float
    batching: Literal["auto", "off"]
    input: str | Sequence[str]
    output: str | Sequence[str]
    signature: str
    by_position: bool


class GraphOptions(TypedDict, total=False):
    stage: Literal["source", "imported", "optimized"]
    first: int
    last: int
    names: bool


class Problem(TypedDict):
    error: str
    code: str


class Engine(TypedDict):
    runtime: str
    provider: str
    device: str
    precision: str
    optimization: str
    cached: bool
    batching: bool
    batching_reason: str
    fallback_reason: str | None


class Verification(TypedDict):
    reference: str
    inputs: str
    cases: int
    error: float | None
    tolerance: float | None
    agreement: float | None
    skipped: str | None


class Candidate(TypedDict):
    name: str
    runtime: str
    precision: str
    items_per_second: float | None
    error: float | None
    latency_ms: float | None
    agreement: float | None
    chosen: bool
    rejected: str | None


class Report(TypedDict):
    stages: list[dict[str, Any]]
    passes: list[dict[str, Any]]
    verification: Verification | None
    candidates: list[Candidate]
    confinement: list[str]


class Status(TypedDict):
    name: str
    version: str
    state: Literal["queued", "compiling", "ready", "failed"]
    stage: str | None
    format: str | None
    sha256: str
    size: int
    created_at: str
    options: dict[str, Any]
    error: Problem | None
    engine: Engine | None
    report: Report | None
    other_signatures: list[dict[str, Any]]
    notes: list[str]


class Alias(TypedDict):
    weights: Weights


class AliasChange(Alias):
    name: str
    alias: str
    previous: Alias | None


class Model(TypedDict):
    name: str
    versions: list[Status]
    aliases: dict[str, Alias]
    source: Literal["api", "folder"]
    unloaded: bool
    notes: list[str]


class Port(TypedDict):
    name: str
    datatype: str
    shape: list[int]
    parameters: NotRequired[dict[str, Any]]


class Metadata(TypedDict):
    name: str
    version: str
    versions: list[str]
    platform: str
    inputs: list[Port]
    outputs: list[Port]


class Node(TypedDict):
    id: int
    name: str
    op: str
    attributes: dict[str, Any]
    provider: str | None
    culprit: bool


Edge = TypedDict(
    "Edge",
    {"from": int, "to": int, "tensor": str, "datatype": str | None, "shape": list[int] | None},
)


class Graph(TypedDict):
    name: str
    version: str
    stage: str
    nodes: list[Node]
    edges: list[Edge]


class Hyperparameter(TypedDict):
    name: str
    kind: str
    parameter: str | None
    value: bool | float | str | None


class StateTensor(TypedDict):
    name: str
    kind: str
    parameter: str | None
    datatype: str | None
    shape: list[int] | None
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    non_finite: int | None


class Optimizer(TypedDict):
    name: str
    version: str
    optimizer: str | None
    step: int | None
    state_bytes: int
    hyperparameters: list[Hyperparameter]
    state: list[StateTensor]
    accumulators: list[StateTensor]
    notes: list[str]
