"""What a folder and a bucket of blobs have in common: both are read through local files.

A blob is durable before any row names it, so a crash leaves garbage, never a broken model. The
methods that take a connection are quick and run inside a write. The slow ones run outside.
"""

import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from tensorkiln.documents import Files
from tensorkiln.store import disk


class Damaged(Exception):
    """A blob is missing, or no longer holds the bytes that its name promises."""


@dataclass(frozen=True)
class Staged:
    """A file in scratch space, about to become a blob."""

    path: Path
    sha256: str
    key: str | None
    """Where a sound copy is stored already, if anywhere."""


def names_of(files: Iterable[Staged]) -> Files:
    return {file.path.name: file.sha256 for file in files}


class Blobs(ABC):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._scratch = disk.claim_scratch(folder.with_name("scratch"))

    def path(self, sha256: str) -> Path:
        """Where a blob lies once `is_sound` or `fetch` has been asked for it. Open it soon."""
        return self._folder / sha256

    def fetch(self, sha256: str) -> Path:
        """Like `path`, for a reader with checks of its own that cannot wait for a whole hash."""
        return self.path(sha256)

    def is_sound(self, sha256: str) -> bool:
        with suppress(Damaged), self.checkout({sha256: sha256}):
            return True
        return False

    def trim(self) -> bool:
        """Shrink the cache, if there is one. False if files in use keep it over its size."""
        return True

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """A folder on the blobs' file system, which even a killed process does not leak."""
        with disk.reporting_full():
            return tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)

    @contextmanager
    def checkout(self, files: Files) -> Iterator[Path]:
        """A folder that holds the blobs under their file names, each checked against its hash."""
        with self.scratch() as folder:
            with disk.reporting_full():
                for name, sha256 in files.items():
                    self._place(sha256, Path(folder, name))
            yield Path(folder)

    def stage(self, path: Path, sha256: str | None = None) -> Staged:
        """Do the slow part of keeping a file, before the write lock is taken."""
        if not stat.S_ISREG(path.lstat().st_mode):
            raise Damaged(f"{path.name} is not a regular file")
        sha256 = sha256 or disk.hash_of(path)
        with disk.reporting_full():
            return Staged(path, sha256, self._prepare(path, sha256))

    @abstractmethod
    def keep(self, connection: sa.Connection, files: Iterable[Staged]) -> None:
        """The staged files stay where they are, so a write that fails can be tried again."""

    @abstractmethod
    def remove(self, connection: sa.Connection, names: Iterable[str]) -> None: ...

    @abstractmethod
    def names(self, connection: sa.Connection) -> set[str]:
        """Of all that are kept."""

    @abstractmethod
    def purge(self) -> None:
        """Do the slow part of `remove`, after its write has committed."""

    @abstractmethod
    def _prepare(self, path: Path, sha256: str) -> str | None:
        """Make the file durable, and return the `key` of its `Staged`."""

    def _place(self, sha256: str, path: Path) -> None:
        try:
            path.hardlink_to(self.path(sha256))
        except FileNotFoundError:
            raise Damaged(f"{path.name} is missing") from None
        if disk.hash_of(path) != sha256:
            raise Damaged(f"{path.name} is damaged")

    def _adopt(self, path: Path, sha256: str) -> None:
        """Give a file its place in the folder in one step, even if another lies there."""
        path.chmod(0o400)
        with self.scratch() as folder, disk.reporting_full():
            link = Path(folder, sha256)
            link.hardlink_to(path)
            link.replace(self.path(sha256))
