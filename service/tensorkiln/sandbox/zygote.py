"""A process that does an entry point's imports once, and then forks a confined child on demand.

A fork takes milliseconds where the imports take seconds, and the children share their pages. The
zygote never sees a model, so no child can inherit anything of another.

Each order comes with a *leash*, a socket on which the zygote tells the child's id. When the caller
pulls it or lets go of it, the zygote kills the child and tells its exit code. When the socket for
the orders closes, the zygote leaves and takes the children along.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from weakref import finalize

import msgspec

from tensorkiln.sandbox.child import Order

# A child inherits these and no others, so that no key or credential reaches it.
_INHERITED = ("LD_LIBRARY_PATH", "LOCPATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_FIXED = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LC_ALL": "C.UTF-8",
}
_CANCEL_SECONDS = 0.1


class Abandoned(Exception):
    """The run was cancelled or lost its zygote, and says nothing about its job."""


class Child:
    """It lives no longer than this object. Until `end`, its id is not given to another process."""

    def __init__(self, leash: Connection) -> None:
        self._leash = leash
        self.pid = int(leash.recv_bytes())

    def end(self) -> int:
        """Kill it if it still runs. Return its exit code, which is negative for a signal."""
        try:
            with self._leash:
                self._leash.send_bytes(b"")
                return int(self._leash.recv_bytes())
        except (EOFError, OSError):
            raise Abandoned from None

    def kill(self) -> None:
        """Without waiting for it to die."""
        self._leash.close()


class Zygote:
    """Its process starts when needed, and ends with `close` or with the last reference."""

    def __init__(
        self, entry: str, imports: Sequence[str] = (), later: Sequence[str] = (), nice: int = 0
    ) -> None:
        """`later` is imported after the first child. With no `imports`, frameworks are barred."""
        self._arguments = (entry, str(nice), ",".join(imports), ",".join(later))
        self._lock = threading.Lock()
        self._orders: socket.socket | None = None

    def start(self) -> socket.socket:
        if self._orders is None:
            orders, theirs = socket.socketpair()
            inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
            with theirs:
                process = subprocess.Popen(
                    # -P keeps the working folder off sys.path, all of which a child may read.
                    [sys.executable, "-P", "-m", f"{__package__}.forking", *self._arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    env=inherited | _FIXED,
                    start_new_session=True,
                )
            self._orders, self._stop = orders, finalize(self, _stop, orders, process)
        return self._orders

    def fork(
        self,
        order: Order,
        descriptors: Sequence[int],
        cancelled: threading.Event | None = None,
    ) -> Child:
        """A child that runs the entry point, and finds the descriptors in `child.inherited`."""
        with self._lock:
            # The process may have died since its last use.
            for _ in range(2):
                with suppress(EOFError, ConnectionError):
                    return self._ask(order, descriptors, cancelled)
                self.close()
        raise Abandoned

    def close(self) -> None:
        if self._orders:
            self._stop()
            self._orders = None

    def _ask(
        self, order: Order, descriptors: Sequence[int], cancelled: threading.Event | None
    ) -> Child:
        leash, theirs = Pipe()
        with theirs:
            message = [msgspec.json.encode(order)]
            socket.send_fds(self.start(), message, [theirs.fileno(), *descriptors])
        while not leash.poll(_CANCEL_SECONDS):
            if cancelled and cancelled.is_set():
                # It is still importing, and would carry out the order afterwards.
                self.close()
                raise Abandoned
        return Child(leash)


def _stop(orders: socket.socket, process: subprocess.Popen[bytes]) -> None:
    orders.close()
    # Its id is still its own, since only the wait below reaps it.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
