"""Blobs in a bucket, with local copies of those that were used last."""

import hashlib
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from tensorkiln.errors import StorageFull
from tensorkiln.store import disk
from tensorkiln.store.blobs.base import Blobs, Damaged, Staged
from tensorkiln.store.blobs.bucket import Bucket

# Whoever was given a path has this long to open it.
GRACE_SECONDS = 5.0
# Measuring the cache looks at every file, so a process adds this share of it before it does.
_SLACK = 0.01


class CachedBlobs(Blobs):
    def __init__(self, folder: Path, bucket: Bucket, capacity: int) -> None:
        super().__init__(folder)
        self._bucket = bucket
        self._capacity = capacity
        self._added = 0
        self._turns = folder.with_name("cache-locks")
        self.trim()

    def fetch(self, sha256: str) -> Path:
        if not self._touch(sha256):
            self.is_sound(sha256)
        return self.path(sha256)

    def trim(self) -> bool:
        self._added = 0
        return self._trim(self._capacity)

    def keep(self, connection: sa.Connection, files: Iterable[Staged]) -> None:
        for file in files:
            assert file.key
            self._bucket.keep(connection, file.sha256, file.key)

    def remove(self, connection: sa.Connection, names: Iterable[str]) -> None:
        names = list(names)
        self._bucket.condemn(connection, names)
        for name in names:
            self.path(name).unlink(missing_ok=True)

    def names(self, connection: sa.Connection) -> set[str]:
        return self._bucket.kept(connection)

    def purge(self) -> None:
        self._bucket.purge()

    def _prepare(self, path: Path, sha256: str) -> str:
        # Sent even if the bucket has it, for only a download could show that copy to be sound.
        key = self._bucket.send(path, sha256)
        self._cache(path, sha256)
        return key

    def _place(self, sha256: str, path: Path) -> None:
        # Processes that want the same blob take turns, and so share one download and one file.
        (turn := self._turns / sha256[:2]).mkdir(parents=True, exist_ok=True)
        with disk.locked(turn):
            if self._touch(sha256):
                with suppress(Damaged):
                    return super()._place(sha256, path)
            try:
                self._download(sha256, path)
            except StorageFull:
                path.unlink(missing_ok=True)
                self._trim(0)
                self._download(sha256, path)
            return self._cache(path, sha256)

    def _download(self, sha256: str, path: Path) -> None:
        # It may be a link to a damaged copy, which others have mapped.
        path.unlink(missing_ok=True)
        digest = hashlib.sha256()
        try:
            with disk.reporting_full(), path.open("wb") as file:
                for chunk in self._bucket.read(sha256):
                    file.write(chunk)
                    digest.update(chunk)
        except FileNotFoundError:
            raise Damaged(f"{path.name} is missing") from None
        if digest.hexdigest() != sha256:
            raise Damaged(f"{path.name} is damaged")

    def _cache(self, path: Path, sha256: str) -> None:
        """No sync: a copy is checked whenever it is used."""
        self._adopt(path, sha256)
        self._touch(sha256)
        self._added += path.stat().st_size
        if self._added > self._capacity * _SLACK:
            self.trim()

    def _touch(self, sha256: str) -> bool:
        """Note a use, or say that there is no copy."""
        try:
            with self.path(sha256).open("rb") as file:
                modified = os.fstat(file.fileno()).st_mtime_ns
                os.utime(file.fileno(), ns=(time.time_ns(), modified))
        except FileNotFoundError:
            return False
        return True

    def _trim(self, capacity: int) -> bool:
        """Drop the copies that were used longest ago. One that is in use would free nothing."""
        copies: dict[Path, os.stat_result] = {}
        for path in self._folder.glob("*"):
            with suppress(FileNotFoundError):
                copies[path] = path.stat()
        excess = sum(copy.st_size for copy in copies.values()) - capacity
        for path, copy in sorted(copies.items(), key=lambda item: item[1].st_atime):
            if excess <= 0 or copy.st_atime > time.time() - GRACE_SECONDS:
                break
            if copy.st_nlink == 1:
                path.unlink(missing_ok=True)
                excess -= copy.st_size
        return excess <= 0
