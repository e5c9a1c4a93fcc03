"""An engine's files, held for as long as its version is served, and watched for changes."""

import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from weakref import finalize

from tensorkiln.documents import Files
from tensorkiln.store.blobs import Blobs

# Below this, a look at the file after each run would be a measurable share of the run.
_COPIED_BYTES = 1 << 20


class EngineFiles:
    """Weights are mapped, so a write into their blob would change a loaded engine's answers.

    Small files are therefore private copies. Large ones are the blobs themselves, which lets
    processes share them, and `changed` tells when they can no longer be trusted.
    """

    def __init__(self, blobs: Blobs, files: Files) -> None:
        stack = ExitStack()
        finalize(self, stack.close)
        self.folder = stack.enter_context(blobs.checkout(files))
        paths = [self.folder / name for name in files]
        self.size = sum(path.stat().st_size for path in paths)
        self.watched = {str(path): _stamp(str(path)) for path in paths if not _detach(path)}

    def changed(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self.watched.items())


def _detach(path: Path) -> bool:
    # On a full disk the file is watched instead.
    with suppress(OSError):
        if path.stat().st_size < _COPIED_BYTES:
            shutil.copyfile(path, path.with_suffix(".copy")).replace(path)
            return True
    return False


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)  # noqa: PTH116 (after every run, and Path would double the cost)
    return status.st_size, status.st_mtime_ns
