"""What a child has used so far, as far as this system tells."""

import os
import re
from pathlib import Path


def memory_of(pid: int) -> int:
    """Includes shared mappings, which RLIMIT_DATA misses, but not mapped files."""
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", _read(pid, "status"))
    return sum(map(int, sizes)) * 1024


def seconds_of(pid: int, elapsed: float) -> float:
    """Leaves out the wait for a core, so that a busy server does not fail a compile.

    A child that keeps itself waiting, with more threads than cores, is charged for their work.
    """
    schedule, stat = _read(pid, "schedstat"), _read(pid, "stat")
    if not (schedule and stat):
        return elapsed
    waited = int(schedule.split()[1]) / 1e9
    user, system = stat.rpartition(")")[2].split()[11:13]
    worked = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return max(elapsed - waited, worked / len(os.sched_getaffinity(0)))


def _read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""
