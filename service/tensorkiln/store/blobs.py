"""Files named by their SHA-256, so that no client's string ever becomes a path.

A blob is synced and renamed into place before any row names it: a crash leaves garbage, never a
broken model. `keep` and `sweep` are called inside a catalog write, so they cannot race.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.documents import Files


class Damaged(Exception):
    """A blob is missing, or no longer holds the bytes that its name promises."""


@dataclass(frozen=True)
class Staged:
    """A file in scratch space, about to become a blob."""

    path: Path
    sha256: str
    known: bool
    """The store holds a sound copy already."""


def names_of(files: Iterable[Staged]) -> Files:
    return {file.path.name: file.sha256 for file in files}


class Blobs:
    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir.absolute() / "blobs"
        self._folder.mkdir(exist_ok=True)
        self._scratch = _claim_scratch(data_dir.absolute() / "scratch")

    def path(self, sha256: str) -> Path:
        return self._folder / sha256

    def is_sound(self, sha256: str) -> bool:
        try:
            return _hash(self.path(sha256)) == sha256
        except FileNotFoundError:
            return False

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A folder on the blobs' file system, which even a killed process does not leak."""
        return tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)

    @contextmanager
    def checkout(self, files: Files) -> Iterator[Path]:
        """A folder that holds the blobs under their file names, each checked against its hash."""
        with self.scratch() as folder:
            for name, sha256 in files.items():
                try:
                    Path(folder, name).hardlink_to(self.path(sha256))
                except FileNotFoundError:
                    raise Damaged(f"{name} is missing") from None
                if _hash(Path(folder, name)) != sha256:
                    raise Damaged(f"{name} is damaged")
            yield Path(folder)

    def stage(self, path: Path, sha256: str | None = None) -> Staged:
        """Do the slow part of keeping a file, before the write lock is taken."""
        if not stat.S_ISREG(path.lstat().st_mode):
            raise Damaged(f"{path.name} is not a regular file")
        sha256 = sha256 or _hash(path)
        known = self.is_sound(sha256)
        if not known:
            _sync(path)
        return Staged(path, sha256, known)

    def keep(self, files: Iterable[Staged]) -> None:
        for file in files:
            if not (file.known and self.path(file.sha256).exists()):
                _sync(file.path)
                file.path.chmod(0o400)
                file.path.replace(self.path(file.sha256))
        _sync(self._folder)

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self.path(name).unlink(missing_ok=True)

    def sweep(self, wanted: set[str]) -> None:
        for path in self._folder.iterdir():
            if path.name not in wanted:
                path.unlink()


def _claim_scratch(root: Path) -> Path:
    """Make this process's folder, locked while it lives, and remove those of the dead."""
    root.mkdir(exist_ok=True)
    for other in root.iterdir():
        descriptor = os.open(other, os.O_RDONLY)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other, ignore_errors=True)
        os.close(descriptor)
    own = tempfile.mkdtemp(dir=root)
    fcntl.flock(os.open(own, os.O_RDONLY), fcntl.LOCK_EX)
    return Path(own)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
