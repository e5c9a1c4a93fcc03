"""Runs a model on TensorFlow. Only a confined child may import this.

The file is a zip of either a SavedModel with one signature, or a Lite model and its `Selection`.
"""

import shutil
from pathlib import Path

from tensorkiln.documents import Device
from tensorkiln.runtimes.tensorflow.lite import LITE_FILE, LiteEngine
from tensorkiln.runtimes.tensorflow.session import SessionEngine

NAME = "tensorflow"


def load(file: Path, device: Device, threads: int, scratch: Path) -> LiteEngine | SessionEngine:
    shutil.unpack_archive(file, scratch, "zip")
    if (scratch / LITE_FILE).exists():
        return LiteEngine(scratch, threads)
    return SessionEngine(scratch, device, threads)
