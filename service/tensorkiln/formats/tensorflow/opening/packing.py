"""Makes the one file that the runtime loads, and has the runtime judge it."""

import re
import tempfile
from pathlib import Path

import tensorflow as tf

from tensorkiln.errors import InvalidModel, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Context
from tensorkiln.formats.unpack import pack
from tensorkiln.runtimes.engine import Runner
from tensorkiln.runtimes.loading import load_on_framework
from tensorkiln.runtimes.tensorflow import NAME
from tensorkiln.runtimes.tensorflow.values import explain, first_cause

_NO_KERNEL = (
    r"No (registered .* )?OpKernel|unresolved custom op|Select TensorFlow op|builtin opcode"
)


def pack_and_load(folder: Path, context: Context) -> tuple[Path, Runner]:
    files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*"))}
    file = pack(files, context.folder / "original.zip")
    scratch = Path(tempfile.mkdtemp(dir=context.folder))
    with refusals.diagnosed(diagnose):
        return file, load_on_framework(NAME, file, "cpu", context.cores, scratch)


def diagnose(error: Exception) -> Exception:
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return MemoryError()
    cause = explain(first_cause(error))
    kind = UnsupportedOp if re.search(_NO_KERNEL, cause) else InvalidModel
    return kind(f"TensorFlow cannot load the model: {cause}")
