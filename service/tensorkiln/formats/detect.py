"""Tells an upload's format from its content."""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from tensorkiln.errors import CompileError
from tensorkiln.formats import strangers
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.formats.unpack import Upload, unpack

Opener: TypeAlias = Callable[[Found, Context], Original]

FAMILIES = [
    importlib.import_module(name)
    for name in (
        "tensorkiln.formats.onnx",
        "tensorkiln.formats.torch",
        "tensorkiln.formats.tensorflow",
    )
]


def detect(parts: Upload, folder: Path, expansion_limit: int) -> tuple[Found, Opener]:
    def views() -> Iterator[Upload]:
        # Some formats are archives themselves, and are not to be unpacked.
        if len(parts) == 1:
            yield parts
        if (files := unpack(parts, folder, expansion_limit)) is not parts:
            yield files

    failure = None
    for upload in views():
        for family in FAMILIES:
            try:
                if found := family.recognize(upload):
                    return found, family.open_original
            except CompileError as error:
                # Protobuf formats look alike, so what one family finds broken may be another's.
                failure = error
    raise failure or strangers.refusal(upload)
