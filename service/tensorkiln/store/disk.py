"""The data folder's file system: hashing, syncing, locking, and what to do when it fills up."""

import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorkiln.errors import StorageFull

FULL = "the server's disk is full; delete unused versions"
# More than SQLite's log grows to between checkpoints.
_RESERVE_BYTES = 8 << 20
_LOW_BYTES = 1 << 20


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Run alone among the processes and threads that lock this folder."""
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def claim_scratch(root: Path) -> Path:
    """Make this process's folder, locked while it lives, and remove those of the dead."""
    root.mkdir(exist_ok=True)
    with locked(root):
        for other in root.iterdir():
            with _opened(other) as descriptor, suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other, ignore_errors=True)
        own = tempfile.mkdtemp(dir=root)
        fcntl.flock(os.open(own, os.O_RDONLY), fcntl.LOCK_EX)
    return Path(own)


@contextmanager
def reporting_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull(FULL) from error
        raise


def is_low(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _LOW_BYTES


def require_headroom(folder: Path) -> None:
    """Refuse new files that would leave the catalog nothing to write in."""
    if shutil.disk_usage(folder).free < _RESERVE_BYTES:
        raise StorageFull(FULL)


def tend_reserve(folder: Path) -> None:
    """Hold some space back, and give it up when the disk is full: a delete is a write too."""
    reserve, free = folder / "reserve", shutil.disk_usage(folder).free
    if free < _LOW_BYTES:
        reserve.unlink(missing_ok=True)
    elif free > 3 * _RESERVE_BYTES and not reserve.exists():
        with suppress(OSError):
            # Not zeros, which some file systems store in no space.
            reserve.write_bytes(os.urandom(_LOW_BYTES) * (_RESERVE_BYTES // _LOW_BYTES))


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
