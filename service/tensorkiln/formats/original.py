"""What every family of formats gives the compiler."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.documents import Device, Options
from tensorkiln.formats.unpack import Upload
from tensorkiln.graph.sketch import Sketch, Type
from tensorkiln.runtimes.engine import Runner
from tensorkiln.tensors import Signature, Tensors

if TYPE_CHECKING:
    from tensorkiln.formats.onnx.imported import Imported


@dataclass(frozen=True)
class Found:
    family: str
    format: str
    upload: Upload
    name: str
    """The file in `upload` that is the model, or that heads it."""
    parsed: Any = None
    """Whatever recognizing it had to read anyway."""

    @property
    def path(self) -> Path:
        return self.upload[self.name]


@dataclass(frozen=True)
class Context:
    options: Options
    device: Device
    cores: int
    folder: Path
    """Scratch space."""
    samples: Tensors = field(default_factory=dict)
    """The arrays of the `samples` part as they came, for a format that states no shapes."""


@dataclass(frozen=True)
class Hints:
    """What helps to make up inputs that a model will take."""

    table_sizes: Mapping[str, int] = field(default_factory=dict)
    """For an input that indexes a table, as token ids do, the number of entries."""
    dim_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each input, a name for each axis. Free axes of one name get one size."""
    likely_sizes: Sequence[int] = ()
    examples: Sequence[Tensors] = ()
    """Inputs to try as they are, such as those that a model was traced with."""


class Unconvertible(Exception):
    """Names the op, or whatever else, that blocks a conversion."""


@dataclass(frozen=True)
class Conversion:
    name: str
    convert: Callable[[Path, Signature, Sequence[Tensors]], Path]
    """Takes an empty folder, the signature and inputs that ran; writes ONNX there and returns it.

    Its inputs and outputs must have the signature's names. Nothing that it writes is trusted.
    """


@dataclass(frozen=True)
class Original:
    """An upload, running as its author meant it to."""

    runtime: str
    signature: Signature
    engine: Runner
    hints: Hints = field(default_factory=Hints)
    random: str | None = None
    """The part of the model that makes it random."""

    # For ONNX.
    imported: "Imported | None" = None

    # For the frameworks.
    file: Path | None = None
    """What `load_on_framework` made `engine` from, on the CPU. The fallback serves it."""
    sketch: Callable[[], Sketch] | None = None
    """The source graph again, where the loaded model knows more than its file says."""
    watch: Callable[[Sequence[Tensors]], Iterable[tuple[str, Type]]] | None = None
    """Runs on each of some inputs, and tells the types of the source graph's tensors."""
    conversions: Sequence[Conversion] = ()
    """Tried in order, until one gives the original's answers."""
    refused: Sequence[Tensors] = ()
    """Inputs that fit the signature and that the model rejects, so an engine must too."""
    advice: str | None = None
    """What the user could state to get it compiled, should it end on the fallback."""
    precision: str = "fp32"
    signature_name: str | None = None
    other_signatures: Sequence[str] = ()
    """Those of a SavedModel that this is not."""
    has_gpu: bool = False
