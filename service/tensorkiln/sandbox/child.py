"""The life of a confined child: shut itself in, and only then import and run its entry point."""

import os
import pkgutil
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeAlias

import msgspec

from tensorkiln.sandbox.confine import confine

Entry: TypeAlias = Callable[[Path, Path, list[str]], None]
"""Takes the folder to read, the folder to write, and the confinement in force."""

LOG_FILE = "child.log"


class Order(msgspec.Struct):
    readable: str
    writable: str
    seconds: float
    memory: int
    gpu: bool


def run_confined(entry_name: str, order: Order) -> NoReturn:
    code = 1
    try:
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
