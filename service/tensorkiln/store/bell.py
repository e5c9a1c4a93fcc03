"""Wakes the other processes of a store after a change, so that none has to poll fast.

A ring is only a hint. Listeners read the catalog to learn what happened, and do so every
`PATIENCE` seconds even in silence.
"""

import errno
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

PATIENCE = 1.0


class Bell:
    def __init__(self, folder: Path, relay: Callable[[Callable[[], None]], None]) -> None:
        """Pipes reach the processes on this data folder. `relay` passes on rings from afar."""
        folder.mkdir(exist_ok=True)
        self._relay = relay
        self._folder = folder

    def listen(self) -> int:
        """A descriptor that turns readable on a ring; `hush` resets it."""
        path = self._folder / uuid.uuid4().hex
        os.mkfifo(path)
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        # Named only now, since `ring` removes a pipe that has no reader.
        path.rename(path.with_suffix(".fifo"))
        ring = partial(_poke, descriptor)
        threading.Thread(target=self._relay, args=(ring,), name="bell", daemon=True).start()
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


def _poke(descriptor: int) -> None:
    with suppress(BlockingIOError):
        os.write(descriptor, b"!")
