"""Tells an upload's format from its content."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileError
from tensorkiln.formats import strangers
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.size import refuse_oversized_graph
from tensorkiln.formats.unpack import Upload, refuse_oversized_zip, unpack

Opener: TypeAlias = Callable[[Found, Context], Original]

FAMILIES = [
    importlib.import_module(name)
    for name in (
        "tensorkiln.formats.onnx",
        "tensorkiln.formats.torch",
        "tensorkiln.formats.tensorflow",
    )
]


def detect(parts: Upload, folder: Path, limits: UploadLimits) -> tuple[Found, Opener]:
    def views() -> Iterator[Upload]:
        # Some formats are archives themselves, and are not to be unpacked.
        if len(parts) == 1:
            refuse_oversized_zip(next(iter(parts.values())), limits)
            yield parts
        if (files := unpack(parts, folder, limits)) is not parts:
            yield files

    failure = None
    for upload in views():
        for family in FAMILIES:
            try:
                found = family.recognize(upload)
            except CompileError as error:
                # Protobuf formats look alike, so what one family finds broken may be another's.
                found, failure = None, error
            if found:
                refuse_oversized_graph(found, limits)
                return found, family.open_original
    raise failure or strangers.refusal(upload)
