"""Reads the files of a version: to hash them, or to hand them to the store."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tensorkiln.documents import Part
from tensorkiln.errors import InvalidModel, TooLarge
from tensorkiln.repository.layout import Source
from tensorkiln.store import Store
from tensorkiln.store.blobs import Staged
from tensorkiln.store.disk import hash_of
from tensorkiln.store.intake import intake


class StillChanging(Exception):
    """The files changed as they were read."""


def parts_of(source: Source, limit: int) -> list[Part]:
    sizes = {name: path.stat().st_size for name, path in source.files.items()}
    for name in sizes:
        # Such bytes come as surrogates, which no status could show.
        if re.search("[\ud800-\udfff]", name):
            raise InvalidModel(f"the name of the file {name!r} is not UTF-8; rename it")
    if not any(sizes.values()):
        raise InvalidModel(f"{source.model.name!r} is empty")
    if sum(sizes.values()) > limit:
        raise TooLarge(f"its files come to over {limit} bytes; raise --max-upload")
    return [
        Part(role="model", filename=name, sha256=hash_of(path), size=sizes[name])
        for name, path in source.files.items()
    ]


@contextmanager
def staged(store: Store, source: Source, parts: list[Part]) -> Iterator[list[Staged]]:
    """Copies of the files, which must still be what `parts` says."""
    with intake(store) as upload:
        for name, path in source.files.items():
            upload.begin("model", name)
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    upload.write(chunk)
        if upload.parts() != parts:
            raise StillChanging
        yield upload.stage()
