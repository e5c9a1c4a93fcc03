"""Tells an upload's format from its content."""

import importlib
from collections.abc import Iterator
from pathlib import Path

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileError
from tensorkiln.formats import unrecognized
from tensorkiln.formats.families import FAMILIES
from tensorkiln.formats.original import Found
from tensorkiln.formats.unpack import Upload, refuse_oversized_zips, unpack

_RECOGNIZERS = [
    importlib.import_module(f"tensorkiln.formats.{family}.recognize") for family in FAMILIES
]


def detect(parts: Upload, folder: Path, limits: UploadLimits) -> Found:
    def views() -> Iterator[Upload]:
        # Some formats are archives themselves, and are not to be unpacked.
        if len(parts) == 1:
            yield parts
        if (files := unpack(parts, folder, limits)) is not parts:
            yield files

    failure = None
    for upload in views():
        refuse_oversized_zips(upload, limits)
        for recognizer in _RECOGNIZERS:
            try:
                found: Found | None = recognizer.recognize(upload)
            except CompileError as error:
                # Protobuf formats look alike, so what one family finds broken may be another's.
                found, failure = None, error
            if found:
                return found
    raise failure or unrecognized.refusal(upload)
