"""The life of a confined child: shut itself in, and only then run its entry point."""

import ctypes
import os
import pkgutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeAlias

import msgspec

from tensorkiln.sandbox.confine import PR_SET_PDEATHSIG, confine

Entry: TypeAlias = Callable[[Path, Path, list[str]], None]
"""Takes the folder to read, the folder to write, and the confinement in force."""

LOG_FILE = "child.log"
MOST_DESCRIPTORS = 128

inherited: list[int] = []
"""In a child, the descriptors that came with its order."""


class Order(msgspec.Struct):
    readable: str
    writable: str
    memory: int
    gpu: bool


def run_confined(entry_name: str, order: Order, descriptors: list[int], zygote: int) -> NoReturn:
    code = 1
    try:
        _die_with(zygote)
        inherited.extend(descriptors)
        readable, writable = Path(order.readable), Path(order.writable)
        os.chdir(writable)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), 1)
        os.dup2(1, 2)
        # Libraries keep caches and temporary files in these, and may write nowhere else.
        tempfile.tempdir = tempfile.mkdtemp(dir=writable)
        os.environ.update(HOME=tempfile.tempdir, TMPDIR=tempfile.tempdir, USER="tensorkiln")
        confinement = confine(readable, writable, memory=order.memory, gpu=order.gpu)
        entry: Entry = pkgutil.resolve_name(entry_name)
        entry(readable, writable, confinement)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _die_with(parent: int) -> None:
    """Only the zygote can end a child, so none may outlive it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
