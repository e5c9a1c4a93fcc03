"""Forks long-lived confined children from a process that has their imports done.

A child that crashed is back in the time that its model takes to load, and the children share the
pages of their framework. The nursery itself never sees a model. When its socket closes, it leaves
and takes the children along.
"""

import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import finalize

import msgspec
import psutil

from tensorkiln.sandbox.child import Order, run_confined
from tensorkiln.sandbox.frameworks import preload
from tensorkiln.sandbox.launcher import start_python

MOST_DESCRIPTORS = 128
_DESCRIPTORS = "TENSORKILN_DESCRIPTORS"


class Nursery:
    """Its process starts with the first child, and ends when the last reference goes."""

    def __init__(self, entry: str, *imports: str) -> None:
        self._arguments = (entry, *imports)
        self._lock = threading.Lock()
        self._link: socket.socket | None = None
        self._close: Callable[[], object]

    def fork(self, order: Order, descriptors: Sequence[int]) -> psutil.Process:
        """A child that runs the entry point, where `inherited` gives it the descriptors."""
        with self._lock:
            if self._link:
                with suppress(ConnectionError):
                    return _ask(self._link, order, descriptors)
                self._close()
            self._link, theirs = socket.socketpair()
            with theirs:
                # Frameworks chatter as they are imported. The children have logs of their own.
                process = start_python(
                    __name__, *self._arguments, stdin=theirs, stderr=subprocess.DEVNULL
                )
            self._close = finalize(self, _close, self._link, process)
            return _ask(self._link, order, descriptors)


def inherited() -> list[int]:
    return [int(word) for word in os.environ[_DESCRIPTORS].split()]


def _ask(link: socket.socket, order: Order, descriptors: Sequence[int]) -> psutil.Process:
    socket.send_fds(link, [msgspec.json.encode(order)], descriptors)
    if not (pid := link.recv(32)):
        raise ConnectionError("the nursery has died")
    return psutil.Process(int(pid))


def _close(link: socket.socket, process: subprocess.Popen[bytes]) -> None:
    link.close()
    # Its id is still its own, since only the wait below reaps it.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(entry: str, *imports: str) -> None:
    pkgutil.resolve_name(entry)
    preload(imports)
    # The kernel reaps the children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    link = socket.socket(fileno=sys.stdin.fileno())
    try:
        while (message := socket.recv_fds(link, 65536, MOST_DESCRIPTORS))[0]:
            order, descriptors = msgspec.json.decode(message[0], type=Order), message[1]
            if (pid := os.fork()) == 0:
                os.environ[_DESCRIPTORS] = " ".join(map(str, descriptors))
                run_confined(entry, order)
            for descriptor in descriptors:
                os.close(descriptor)
            link.sendall(b"%d" % pid)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
