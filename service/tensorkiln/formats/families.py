"""What the compiler asks of an upload, answered by its family of formats.

Each family is a package, in which these modules have the same names and jobs:

    recognize   finds the model by its content; the only one that may not import a framework
    validate    refuses a graph that is too large or broken
    sketch      describes the graph for drawing, sound or not
    state       reads what a training optimizer left
    opening     makes the `Original`

They draw on `read`, `walk`, `effects`, `inference_mode`, `interface`, `hints` and `convert`,
wherever a family has that job.
"""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import FormatNotInstalled, InvalidModel
from tensorkiln.formats.onnx import validate
from tensorkiln.formats.onnx.repairs import opsets
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.torch.recognize import kind_of
from tensorkiln.graph.sketch import Sketch
from tensorkiln.training.findings import Findings

# In the order in which they are asked, with what the extra of each name installs.
FAMILIES = {
    "onnx": (),
    "torch": ("torch", "onnxscript"),
    "tensorflow": ("tensorflow", "tf2onnx", "h5py", "keras", "tf_keras"),
}


def preload() -> None:
    """Do once what every ONNX upload needs, so that a forked child need not."""
    for job in ("sketch", "state", "opening"):
        _module("onnx", job)
    opsets.runtime_limits()
    validate.known_ops()


def check_size(found: Found, limits: UploadLimits) -> None:
    _module(found.family, "validate").check_size(found, limits)


def sketch_source(found: Found, context: Context) -> Sketch:
    sketch: Sketch = _module(found.family, "sketch").sketch_source(found, context)
    return sketch


def read_state(found: Found, context: Context) -> list[Findings]:
    findings: list[Findings] = _module(found.family, "state").read_state(found, context)
    return findings


def read_checkpoint(path: Path, model: Found) -> list[Findings]:
    """The `checkpoint` part is PyTorch's, whatever the model's format."""
    if kind_of(path) not in ("weights", "module"):
        raise InvalidModel(
            "the 'checkpoint' part is not a PyTorch checkpoint; send a file that torch.save wrote, "
            "or leave the part out: other formats keep their optimizer state in the model itself"
        )
    findings: list[Findings] = _module("torch", "state").read_checkpoint(path, model)
    return findings


def open_original(found: Found, context: Context) -> Original:
    original: Original = _module(found.family, "opening").open_original(found, context)
    return original


def _module(family: str, job: str) -> Any:
    """By name, because a framework is imported only for an upload that needs it."""
    if missing := [name for name in FAMILIES[family] if importlib.util.find_spec(name) is None]:
        raise FormatNotInstalled(
            f"this format needs {', '.join(missing)}; in tensorkiln's folder, run "
            f"pip install -c constraints.txt '.[{family}]' and restart the worker"
        )
    return importlib.import_module(f"tensorkiln.formats.{family}.{job}")
