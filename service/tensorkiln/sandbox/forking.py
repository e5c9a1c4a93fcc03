"""The program that a zygote runs. `zygote.py` has the other side, and what the two say."""

import gc
import os
import pkgutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import msgspec

from tensorkiln.sandbox import frameworks
from tensorkiln.sandbox.child import MOST_DESCRIPTORS, Order, run_confined

_NICEST = 19


def main(entry: str, nice: str, imports: str, later: str) -> None:
    _give_way(int(nice))
    with _importing():
        pkgutil.resolve_name(entry)
    if imports:
        _preload(imports)
    else:
        sys.meta_path.insert(0, frameworks.StartOver())

    orders = socket.socket(fileno=sys.stdin.fileno())
    children: dict[Connection, int] = {}
    while True:
        ready = wait([orders, *children])
        for leash in [leash for leash in children if leash in ready]:
            _end(children.pop(leash), leash)
            if later:
                _preload(later)
                later = ""
        if orders in ready:
            order, leash, descriptors = _next_order(orders)
            children[leash] = _fork(entry, order, descriptors, [leash, *children])
            _tell(leash, children[leash])


def _next_order(orders: socket.socket) -> tuple[Order, Connection, list[int]]:
    message, descriptors, *_ = socket.recv_fds(orders, 65536, 1 + MOST_DESCRIPTORS)
    # The caller may also have died after it sent the order, while the imports went on.
    if not message or (leash := Connection(descriptors[0])).poll():
        os.killpg(os.getpid(), signal.SIGKILL)
    return msgspec.json.decode(message, type=Order), leash, descriptors[1:]


def _fork(entry: str, order: Order, descriptors: list[int], leashes: list[Connection]) -> int:
    zygote = os.getpid()
    if (pid := os.fork()) == 0:
        for leash in leashes:
            leash.close()
        run_confined(entry, order, descriptors, zygote)
    for descriptor in descriptors:
        os.close(descriptor)
    return pid


def _end(pid: int, leash: Connection) -> None:
    os.kill(pid, signal.SIGKILL)
    with leash:
        # To close a socket with something unread would reset it.
        with suppress(EOFError, OSError):
            leash.recv_bytes()
        _tell(leash, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _tell(leash: Connection, number: int) -> None:
    with suppress(ConnectionError):
        leash.send_bytes(b"%d" % number)


def _give_way(nice: int) -> None:
    os.nice(nice)
    if nice == _NICEST and sys.platform == "linux":
        # Only then does a core that compiles count as free. Otherwise the server and its clients
        # may be left to share another. Some container runtimes do not allow it.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    # Linux may share the cores out between sessions first, and this one is its own. The kernel
    # takes one such write in 0.1 s from ordinary users.
    for _ in range(20 if nice else 0):
        try:
            Path("/proc/self/autogroup").write_text(str(nice))
        except BlockingIOError:
            time.sleep(0.1)
            continue
        except OSError:
            pass
        return


@contextmanager
def _importing() -> Iterator[None]:
    """What is imported stays for good, and a child that collected it would copy every page."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _preload(modules: str) -> None:
    # Frameworks chatter as they load. It goes where standard output does, and not into the log.
    log = os.dup(2)
    os.dup2(1, 2)
    with _importing():
        frameworks.preload(modules.split(","))
    sys.stdout.flush()
    os.dup2(log, 2)
    os.close(log)


if __name__ == "__main__":
    main(*sys.argv[1:])
