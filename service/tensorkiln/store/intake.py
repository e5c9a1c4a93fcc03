"""Receives the parts of one upload in constant memory, and turns them into a version."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
        self.path, self.role, self.filename = path, role, filename
        self.file = path.open("wb")
        self.hash = hashlib.sha256()
        self.size = 0


class Intake:
    """Nothing is kept unless `commit` is called before the `intake` block ends."""

    _current: _Spool

    def __init__(self, store: Store, folder: Path, cleanup: ExitStack) -> None:
        self._store = store
        self._folder = folder
        self._cleanup = cleanup
        self._spools: dict[tuple[str, str], _Spool] = {}

    def begin(self, role: PartRole, filename: str) -> None:
        key = (role, filename if role == "model" else "")
        if key in self._spools:
            raise InvalidRequest(f"the {role} part {filename!r} repeats an earlier one")
        if len(self._spools) == MAX_PARTS:
            raise TooLarge(f"an upload may have at most {MAX_PARTS} parts; send an archive")
        if self._spools:
            self._current.file.close()
        self._current = _Spool(self._folder / str(len(self._spools)), role, filename)
        self._cleanup.callback(self._current.file.close)
        self._spools[key] = self._current

    def write(self, data: bytes | memoryview) -> None:
        self._current.file.write(data)
        self._current.hash.update(data)
        self._current.size += len(data)

    def parts(self) -> list[Part]:
        return [
            Part(
                role=each.role, filename=each.filename, sha256=each.hash.hexdigest(), size=each.size
            )
            for each in self._spools.values()
        ]

    def commit(self, name: str, options: Options) -> tuple[Version, bool]:
        """Once this returns the upload is durable. See `Catalog.add` for the result."""
        parts = self.parts()
        if not any(part.role == "model" and part.size for part in parts):
            raise InvalidRequest(
                "the upload holds no model: send the file as the body "
                "(curl -X POST -T model.onnx URL) or as a multipart part named 'model'"
            )
        return self._store.catalog.add(name, Draft(options=options, parts=parts), self.stage())

    def stage(self) -> list[Staged]:
        self._current.file.close()
        blobs = self._store.blobs
        return [blobs.stage(each.path, each.hash.hexdigest()) for each in self._spools.values()]


@contextmanager
def intake(store: Store) -> Iterator[Intake]:
    with reporting_full(), store.blobs.scratch() as folder, ExitStack() as cleanup:
        yield Intake(store, Path(folder), cleanup)
