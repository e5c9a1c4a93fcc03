"""Receives the parts of one upload in constant memory, and turns them into a version."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tensorkiln.documents import Options, Part, PartRole
from tensorkiln.errors import InvalidRequest, TooLarge
from tensorkiln.store import Store
from tensorkiln.store.blobs import Staged
from tensorkiln.store.disk import reporting_full
from tensorkiln.store.versions import Draft, Version

MAX_PARTS = 10_000


class _Spool:
    def __init__(self, path: Path, role: PartRole, filename: str) -> None:
        self.path, self._role, self._filename = path, role, filename
        self.file = path.open("wb")
        self._hash, self._size = hashlib.sha256(), 0

    def write(self, data: bytes | memoryview) -> None:
        self._size += self.file.write(data)
        self._hash.update(data)

    def part(self) -> Part:
        sha256 = self._hash.hexdigest()
        return Part(role=self._role, filename=self._filename, sha256=sha256, size=self._size)


class Intake:
    """Nothing is kept unless `commit` is called before the `intake` block ends."""

    _current: _Spool

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        self._spools: dict[tuple[str, str], _Spool] = {}

    def begin(self, role: PartRole, filename: str) -> None:
        key = (role, filename if role == "model" else "")
        if key in self._spools:
            raise InvalidRequest(f"the {role} part {filename!r} repeats an earlier one")
        if len(self._spools) == MAX_PARTS:
            raise TooLarge(f"an upload may have at most {MAX_PARTS} parts; send an archive")
        self.close()
        path = self._folder / str(len(self._spools))
        self._current = self._spools[key] = _Spool(path, role, filename)

    def write(self, data: bytes | memoryview) -> None:
        self._current.write(data)

    def close(self) -> None:
        """End the part that is being written."""
        if self._spools:
            self._current.file.close()

    def parts(self) -> list[Part]:
        return [spool.part() for spool in self._spools.values()]

    def stage(self) -> list[Staged]:
        self.close()
        stage = self._store.blobs.stage
        return [stage(spool.path, spool.part().sha256) for spool in self._spools.values()]

    def commit(self, name: str, options: Options) -> tuple[Version, bool]:
        """Once this returns the upload is durable. See `Catalog.add` for the result."""
        draft = Draft(options=options, parts=self.parts())
        if not any(part.role == "model" and part.size for part in draft.parts):
            raise InvalidRequest(
                "the upload holds no model: send the file as the body "
                "(curl -X POST -T model.onnx URL) or as a multipart part named 'model'"
            )
        return self._store.catalog.add(name, draft, self.stage())


@contextmanager
def intake(store: Store) -> Iterator[Intake]:
    with (
        reporting_full(),
        store.blobs.scratch() as folder,
        closing(Intake(store, Path(folder))) as upload,
    ):
        yield upload
