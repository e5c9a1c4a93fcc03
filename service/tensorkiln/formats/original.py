"""What every family of formats gives the compiler.

A family is a module with two functions:

    recognize(upload: Upload) -> Found | None      by content, without importing a framework
    open_original(found: Found, context: Context) -> Original
"""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.documents import Device, Options
from tensorkiln.errors import FormatNotInstalled
from tensorkiln.formats.unpack import Upload
from tensorkiln.runtimes.engine import Runner
from tensorkiln.tensors import Signature, Tensors

if TYPE_CHECKING:
    from tensorkiln.formats.onnx.imported import Imported


@dataclass(frozen=True)
class Found:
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
    loaded: Any = None
    """The format's own object, from which the source graph learns what the file does not say."""
    conversions: Sequence[Conversion] = ()
    """Tried in order, until one gives the original's answers."""
    advice: str | None = None
    """What the user could state to get it compiled, should it end on the fallback."""
    precision: str = "fp32"
    signature_name: str | None = None
    other_signatures: Sequence[str] = ()
    """Those of a SavedModel that this is not."""
    has_gpu: bool = False
    check_state: Callable[[], None] = lambda: None
    """Called after the trials. Raises `StatefulModel`, naming the state, if they changed any."""


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise FormatNotInstalled(
            f"this format needs {', '.join(missing)}; in tensorkiln's folder, run "
            f"pip install -c constraints.txt '.[{extra}]' and restart the worker"
        )
