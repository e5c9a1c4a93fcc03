"""A process that imports an entry point once and forks a confined child for each job.

A fork takes milliseconds where the imports take a second. The zygote never sees a job's files, so
no child can inherit anything of an earlier one. It reads one `Order` a line and answers each with
one `Exit`; when its input closes, it kills the running child and leaves.
"""

import os
import pkgutil
import re
import select
import signal
import sys
import time
from pathlib import Path
from typing import Literal

import msgspec

from tensorkiln.sandbox.child import Order, run_confined

_WATCH_SECONDS = 0.1


class Exit(msgspec.Struct):
    code: int
    """As in `subprocess`: negative for a signal."""
    exceeded: Literal["time", "memory"] | None = None


def main(entry_name: str) -> None:
    pkgutil.resolve_name(entry_name)
    for line in sys.stdin.buffer:
        order = msgspec.json.decode(line, type=Order)
        # The pipe carries nothing: it closes when the child ends.
        ended, alive = os.pipe()
        pid = os.fork()
        if pid == 0:
            # In case the zygote is killed and nobody is left to watch the clock.
            signal.alarm(int(order.seconds) + 5)
            run_confined(entry_name, order)
        os.close(alive)
        ending = _watch(pid, ended, order)
        os.close(ended)
        os.write(sys.stdout.fileno(), msgspec.json.encode(ending) + b"\n")


def _watch(pid: int, ended: int, order: Order) -> Exit:
    deadline = time.monotonic() + order.seconds
    exceeded: Literal["time", "memory"] | None = None
    ready: list[int] = []
    while not ready and not exceeded:
        ready, _, _ = select.select([ended, sys.stdin.fileno()], [], [], _WATCH_SECONDS)
        if not ready and time.monotonic() > deadline:
            exceeded = "time"
        elif not ready and _memory_of(pid) > order.memory:
            exceeded = "memory"
    os.kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if sys.stdin.fileno() in ready:
        sys.exit()
    return Exit(code, exceeded)


def _memory_of(pid: int) -> int:
    """Includes shared mappings, which RLIMIT_DATA misses, but not mapped files."""
    status = Path(f"/proc/{pid}/status")
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status.read_text()) if status.exists() else []
    return sum(map(int, sizes)) * 1024


if __name__ == "__main__":
    main(sys.argv[1])
