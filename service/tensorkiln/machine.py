"""What this process may use of its machine: affinity and cgroup limits, not the host's totals."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil


def cpu_count(root: Path = Path("/")) -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _cgroups(root, "cpu"):
        limit = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if limit and limit[0].isdigit():
            counts.append(math.ceil(int(limit[0]) / int(limit[1])))
    return min(count or 1 for count in counts)


def memory_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def share_of_tasks(root: Path = Path("/")) -> float:
    """How much of the tightest limit on processes and threads is taken. Zero if there is none."""
    shares = [0.0]
    for group in _cgroups(root, "pids"):
        match _words(group / "pids.current") + _words(group / "pids.max"):
            case [current, limit] if limit.isdigit():
                shares.append(int(current) / max(int(limit), 1))
    return max(shares)


def cpu_features() -> list[str]:
    """The instruction sets, which decide how an engine lays out its weights."""
    listed = re.search(r"^(?:flags|Features)\s*:(.*)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return [platform.machine(), *sorted(listed[1].split() if listed else [platform.processor()])]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, whose limits bind it too, in cgroup v1 and v2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
