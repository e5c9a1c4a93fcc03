"""The records that pass between the API, the store and the compiler.

They are stored as JSON, so a field may be added with a default but not renamed or removed
without a migration.
"""

import hashlib
import json
import re
import time
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, Field, field_validator, model_validator

from tensorkiln.errors import InvalidRequest
from tensorkiln.report import Report
from tensorkiln.tensors import DTYPES, Signature, TensorSpec

State: TypeAlias = Literal["queued", "compiling", "ready", "failed"]
Device: TypeAlias = Literal["cpu", "cuda"]
PartRole: TypeAlias = Literal["model", "samples", "checkpoint"]
Files: TypeAlias = dict[str, str]
"""File name to the SHA-256 of its blob."""

# The files of a portable model, and of a plain engine.
MODEL_FILE, WEIGHTS_FILE, WARMUP_FILE = "model.onnx", "weights.bin", "warmup.npz"
# Stands in for the first two where a model runs on its own framework.
ORIGINAL_FILE = "original.bin"

# Of an input that takes any rank, only matrices are batched.
MERGED_RANK = 2


def check_name(name: str) -> str:
    if name == "stats":
        raise InvalidRequest("the model name 'stats' is reserved; choose another")
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name):
        raise InvalidRequest(
            f"{name[:140]!r} is not a model name: use 1 to 128 letters, digits, '.', '_' or '-', "
            "starting with a letter or digit"
        )
    return name


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Options(BaseModel, frozen=True, extra="forbid"):
    """How an upload is to be compiled and served."""

    promote: bool = Field(True, description="Let it answer requests that name no version")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N")
    optimize: Literal["none", "basic", "all"] = Field(
        "all", description="The boldest optimization to try"
    )
    tolerance: float | None = Field(
        None, gt=0, lt=1, description="The error accepted in exchange for speed; needs `samples`"
    )
    batching: Literal["auto", "off"] = Field(
        "auto", description="auto merges requests whose rows are proven independent"
    )
    input: list[str] = Field(
        [], description="NAME:DATATYPE:-1x3x224x224 states or narrows an input"
    )
    by_position: bool = Field(
        False, description="`input` may name PyTorch inputs as Triton does: INPUT__0, or by order"
    )
    output: list[str] = Field([], description="Serve these tensors, from anywhere in the graph")
    signature: str | None = Field(
        None, description="The SavedModel signature or TorchScript method"
    )

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", device):
            raise ValueError(f"{device[:40]!r} is not auto, cpu, cuda or cuda:N")
        return device

    @field_validator("input")
    @classmethod
    def _readable_inputs(cls, texts: list[str]) -> list[str]:
        _no_repeats([_input_spec(text).name for text in texts])
        return texts

    @field_validator("output")
    @classmethod
    def _distinct_outputs(cls, names: list[str]) -> list[str]:
        _no_repeats(names)
        return names

    @model_validator(mode="after")
    def _tolerance_can_be_used(self) -> Self:
        if self.tolerance and self.optimize != "all":
            raise ValueError(f"tolerance needs optimize=all, not optimize={self.optimize}")
        return self

    @property
    def needs_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def gpu(self) -> int:
        """Which GPU to use, if any is used."""
        return int(self.device.partition(":")[2] or 0)

    def stated_inputs(self) -> list[TensorSpec]:
        return [_input_spec(text) for text in self.input]


def _input_spec(text: str) -> TensorSpec:
    size = r"(?:-1|[0-9]{1,18})"
    match = re.fullmatch(rf"(.+):(\w+):({size}(?:x{size})*)?", text)
    if not match:
        raise ValueError(f"{text!r} is not NAME:DATATYPE:SHAPE, as in image:FP32:-1x3x224x224")
    name, datatype, shape = match.groups()
    if datatype not in DTYPES:
        raise ValueError(f"{datatype!r} is not a datatype; use one of {', '.join(DTYPES)}")
    sizes = tuple(map(int, shape.split("x"))) if shape else ()
    return TensorSpec(name=name, datatype=datatype, shape=sizes)


def _no_repeats(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is given twice")


class UploadLimits(BaseModel, frozen=True):
    """The operator's limits on what only a confined child may look at."""

    unpacked: int
    files: int
    nodes: int
    nesting: int


class Part(BaseModel, frozen=True):
    """One uploaded file."""

    role: PartRole
    filename: str
    sha256: str
    size: int


def recipe_of(parts: list[Part], options: Options) -> str:
    """All that an engine depends on besides its target: equal recipes share one engine."""
    # File names matter only to tell several model parts apart.
    named = sum(part.role == "model" for part in parts) > 1
    contents = sorted(
        (part.role, part.filename if named and part.role == "model" else "", part.sha256)
        for part in parts
    )
    # Defaults are left out, so that adding an option does not change the stored recipes.
    return digest_of([contents, options.model_dump(exclude={"promote"}, exclude_defaults=True)])


class Problem(BaseModel):
    error: str
    code: str


class EngineInfo(BaseModel, frozen=True):
    runtime: str
    provider: str
    device: Device
    gpu: int | None = None
    precision: str
    optimization: str
    settings: dict[str, str | int] = {}
    """For the runtime, in its own words."""
    cuda_graphs: bool = False
    checks_indexes: bool = False
    """The graph has extra outputs that tell of an index out of range."""
    refuses_empty: bool = False
    """ONNX Runtime's recurrent ops end the process on a tensor with no values."""
    backed_to: float | None = None
    """If set, a plain engine takes unusual inputs, and checks each new shape to this error."""
    input_ranges: dict[str, tuple[float, float]] = {}
    """The values that an int8 engine was calibrated on."""
    batching: bool
    batching_reason: str
    batching_aligned: bool = False
    """Only requests whose inputs agree in the free sizes of each axis are merged."""
    fallback_reason: str | None = None
    """Why the model runs on its own framework, and what would get it compiled."""
    steady: bool = False
    """The cost of a run depends on the shapes of its inputs alone."""
    parallel: bool = True
    """A run is long enough to gain from several threads."""
    most_values: int | None = None
    """Batches with more input values than this were measured to be slower for each row."""
    streams: int | None = None
    """The most runs at a time that pay, if that is not one for each core."""
    confined: bool = False
    """It runs in a confined child, and not in the API process. Set when it is served."""
    confined_reason: str | None = None
    confined_until: str | None = None
    """When it returns to the API process, if it is only a suspect."""


class Quarantine(BaseModel):
    """Keeps an engine out of the API process, which it has brought down or is suspected of it."""

    reason: str
    until: float | None
    """Unix time. None where there is no doubt."""
    strikes: int

    @property
    def in_force(self) -> bool:
        return self.until is None or time.time() < self.until


class Portable(BaseModel):
    """The unoptimized form of an upload, which runs on any machine: ONNX, or else the original."""

    format: str
    runtime: str
    signature: Signature
    precision: str
    files: Files = {}
    artefacts: Files = {}
    """What the import wrote for people to look at: graphs and optimizer state."""
    quarantine: Quarantine | None = None
    signature_name: str | None = None
    other_signatures: list[str] = []
    """Those of a SavedModel that this is not. Each is compiled by a job of its own."""


class Build(BaseModel):
    """An engine made from a portable model for one target."""

    engine: EngineInfo
    report: Report
    provisional: bool = False
    """A quicker engine may exist: the machine was busy, or time too short to try everything."""
    files: Files = {}
    artefacts: Files = {}
