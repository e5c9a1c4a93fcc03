"""A process that imports an entry point once and forks a confined child for each job.

A fork takes milliseconds where the imports take seconds. The zygote never sees a job's files, so
no child can inherit anything of an earlier one. It reads one `Order` a line and answers each with
one `Exit`; when its input closes, it kills the running child and leaves.
"""

import ctypes
import gc
import os
import pkgutil
import select
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from tensorkiln.sandbox import frameworks, usage
from tensorkiln.sandbox.child import Order, run_confined
from tensorkiln.sandbox.confine import PR_SET_PDEATHSIG

_WATCH_SECONDS = 0.1


class Exit(msgspec.Struct):
    code: int
    """As in `subprocess`: negative for a signal."""
    exceeded: Literal["time", "memory"] | None = None


def main(entry_name: str, nice: int, framework_name: str) -> None:
    _give_way(nice)
    framework = frameworks.FRAMEWORKS.get(framework_name)
    with _importing():
        pkgutil.resolve_name(entry_name)
    if framework:
        _preload(framework.always)
    else:
        sys.meta_path.insert(0, frameworks.StartOver())
    for count, line in enumerate(sys.stdin.buffer):
        ending = _run(entry_name, msgspec.json.decode(line, type=Order))
        os.write(sys.stdout.fileno(), msgspec.json.encode(ending) + b"\n")
        if framework and count == 0:
            _preload(framework.sometimes)


def _give_way(nice: int) -> None:
    os.nice(nice)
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


def _preload(modules: tuple[str, ...]) -> None:
    # Frameworks chatter as they load, which belongs neither among the exits nor in the log.
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(os.devnull).open("wb") as nowhere, _importing():
        for descriptor in kept:
            os.dup2(nowhere.fileno(), descriptor)
        frameworks.preload(modules)
        sys.stdout.flush()
    for descriptor, copy in kept.items():
        os.dup2(copy, descriptor)
        os.close(copy)


def _run(entry_name: str, order: Order) -> Exit:
    # The pipe carries nothing: it closes when the child ends.
    ended, alive = os.pipe()
    zygote = os.getpid()
    pid = os.fork()
    if pid == 0:
        _die_with(zygote)
        run_confined(entry_name, order)
    os.close(alive)
    ending = _watch(pid, ended, order)
    os.close(ended)
    return ending


def _die_with(parent: int) -> None:
    """In case the zygote is killed and nobody is left to watch the clock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _watch(pid: int, ended: int, order: Order) -> Exit:
    started = time.monotonic()
    exceeded: Literal["time", "memory"] | None = None
    ready: list[int] = []
    while not ready and not exceeded:
        ready, _, _ = select.select([ended, sys.stdin.fileno()], [], [], _WATCH_SECONDS)
        if not ready and usage.seconds_of(pid, time.monotonic() - started) > order.seconds:
            exceeded = "time"
        elif not ready and usage.memory_of(pid) > order.memory:
            exceeded = "memory"
    os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if sys.stdin.fileno() in ready:
        sys.exit()
    return Exit(code, exceeded)


if __name__ == "__main__":
    # Nobody is left to hear of the last exit.
    with suppress(BrokenPipeError):
        main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
