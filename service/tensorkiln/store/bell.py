"""Wakes the other processes on a data folder after a change, so that none has to poll fast.

A ring is only a hint. Listeners read the catalog to learn what happened, and do so every
`PATIENCE` seconds even in silence.
"""

import errno
import os
import uuid
from contextlib import suppress
from pathlib import Path

PATIENCE = 2.0


class Bell:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder

    def listen(self) -> int:
        """A descriptor that turns readable on a ring; `hush` resets it."""
        path = self._folder / uuid.uuid4().hex
        os.mkfifo(path)
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        # Named only now, since `ring` removes a pipe that has no reader.
        path.rename(path.with_suffix(".fifo"))
        return descriptor

    @staticmethod
    def hush(descriptor: int) -> None:
        with suppress(BlockingIOError):
            os.read(descriptor, 65536)

    def ring(self) -> None:
        for path in self._folder.glob("*.fifo"):
            try:
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as pipe:
                    pipe.write(b"!")
            except OSError as error:
                if error.errno == errno.ENXIO:
                    path.unlink(missing_ok=True)
