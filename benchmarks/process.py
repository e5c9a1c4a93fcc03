"""A server's process tree: started, paused, measured and ended as one."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals

import httpx
import psutil

from benchmarks.machine import CACHE, ROOT, BenchmarkError

HOST = "127.0.0.1"
START_SECONDS = 60


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class Tree:
    def __init__(self, pid: int) -> None:
        self.root = psutil.Process(pid)

    def members(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.root, *self.root.children(recursive=True)]
        return []

    def pause(self) -> None:
        _signal(self.members(), SIGSTOP)

    def resume(self) -> None:
        # Children first, so that no supervisor wakes to find its workers silent.
        _signal(self.members()[::-1], SIGCONT)

    def listeners(self) -> Iterator[tuple[psutil.Process, str, int]]:
        for member in self.members():
            with suppress(psutil.NoSuchProcess):
                for connection in member.net_connections("tcp"):
                    if connection.status == psutil.CONN_LISTEN and connection.laddr:
                        yield member, connection.laddr.ip, connection.laddr.port

    def cpu_share(self, seconds: float) -> float:
        """The cores that the tree uses over the next `seconds`."""
        before = self.cpu_seconds()
        time.sleep(seconds)
        return max(0, self.cpu_seconds() - before) / seconds

    def settle(self) -> None:
        """Waits for background work to end, but not for a tree that never rests."""
        for _ in range(20):
            if self.cpu_share(0.5) < 0.05:
                return

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self.members():
            with suppress(psutil.NoSuchProcess):
                times = member.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total


@contextmanager
def launch(
    name: str,
    command: Sequence[str | Path],
    settings: Mapping[str, str],
    probe: Callable[[], httpx.Response],
) -> Iterator[Tree]:
    """Runs `command` for the length of the block, which starts once `probe` gets a 200."""
    log = CACHE / "logs" / f"{name}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    # tensorkiln is measured with its default settings, whatever the shell exports.
    env = {key: value for key, value in os.environ.items() if not key.startswith("TENSORKILN_")}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**env, **settings},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    tree = Tree(process.pid)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(probe):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"{name} did not start; see {log}")
            time.sleep(0.02)
        for _, address, port in tree.listeners():
            if not ip_address(address.removeprefix("::ffff:")).is_loopback:
                raise BenchmarkError(f"{name} listens on {address}:{port}, beyond loopback")
        yield tree
    finally:
        members = tree.members()  # Listed now, as orphans cannot be traced later.
        tree.resume()
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        _signal(members, SIGKILL)
        process.wait()


def _answers(probe: Callable[[], httpx.Response]) -> bool:
    with suppress(httpx.TransportError):
        return probe().status_code == httpx.codes.OK
    return False


def _signal(members: list[psutil.Process], signal: Signals) -> None:
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal)
