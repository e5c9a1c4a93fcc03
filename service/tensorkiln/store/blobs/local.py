"""Blobs in the data folder. They come and go inside a write, so a delete cannot race an upload."""

from collections.abc import Iterable
from pathlib import Path

import sqlalchemy as sa

from tensorkiln.store import disk
from tensorkiln.store.blobs.base import Blobs, Staged


class LocalBlobs(Blobs):
    def is_sound(self, sha256: str) -> bool:
        # Without a checkout, so that it works on a full disk.
        try:
            return disk.hash_of(self.path(sha256)) == sha256
        except FileNotFoundError:
            return False

    def keep(self, connection: sa.Connection, files: Iterable[Staged]) -> None:
        for file in files:
            if not (file.key and self.path(file.sha256).exists()):
                disk.sync(file.path)
                self._adopt(file.path, file.sha256)
        disk.sync(self._folder)

    def remove(self, connection: sa.Connection, names: Iterable[str]) -> None:
        for name in names:
            self.path(name).unlink(missing_ok=True)

    def names(self, connection: sa.Connection) -> set[str]:
        return {path.name for path in self._folder.iterdir()}

    def purge(self) -> None:
        pass

    def _prepare(self, path: Path, sha256: str) -> str | None:
        if self.is_sound(sha256):
            return sha256
        disk.sync(path)
        disk.require_headroom(self._folder)
        return None
