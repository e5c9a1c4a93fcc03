"""The parent's side of the sandbox."""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

import msgspec

from tensorkiln.sandbox import zygote
from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.zygote import Exit

# The child inherits these and no others, so that no key or credential reaches it.
_INHERITED = ("LD_LIBRARY_PATH", "LOCPATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_FIXED = {"ORT_DISABLE_TELEMETRY": "1", "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C.UTF-8"}


class Abandoned(Exception):
    """The run was stopped from outside and says nothing about its job."""


class Sandbox:
    """Runs `entry` ("package.module:function"), each time in a fresh confined child."""

    def __init__(self, entry: str) -> None:
        self._entry = entry
        self._zygote = self._start()

    def run(self, order: Order, cancelled: threading.Event) -> Exit:
        """When this returns or raises, the child is dead and can no longer touch its files."""
        if self._zygote.poll() is not None:
            self._restart()
        orders, exits = self._zygote.stdin, self._zygote.stdout
        assert orders and exits
        with suppress(BrokenPipeError):
            orders.write(msgspec.json.encode(order) + b"\n")
        while not cancelled.is_set():
            if select.select([exits], [], [], 0.2)[0]:
                if line := exits.readline():
                    return msgspec.json.decode(line, type=Exit)
                break
        self._restart()
        raise Abandoned

    def close(self) -> None:
        with self._zygote, suppress(ProcessLookupError):
            os.killpg(self._zygote.pid, signal.SIGKILL)

    def _restart(self) -> None:
        self.close()
        self._zygote = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        return start_python(zygote.__name__, self._entry, stdin=pipe, stdout=pipe, bufsize=0)


def start_python(*arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return subprocess.Popen(
        # -P keeps the working folder off sys.path, all of which the child may read.
        [sys.executable, "-P", "-m", *arguments],
        env=inherited | _FIXED,
        start_new_session=True,
        **options,
    )
