"""Runs an entry point to its end in a confined child, within limits of time and memory."""

import shutil
import signal
import threading
import time
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Literal, TypeAlias

from tensorkiln.sandbox import usage
from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.frameworks import FRAMEWORKS
from tensorkiln.sandbox.zygote import Abandoned, Zygote

Limit: TypeAlias = Literal["time", "memory"]

# A zygote with a framework holds some 300 MB, which an idle server is to give back.
_IDLE_SECONDS = 60
_WATCH_SECONDS = 0.1
_TRIES = 3


@dataclass(frozen=True)
class Exit:
    code: int
    """As in `subprocess`: negative for a signal."""
    exceeded: Limit | None = None


class Sandbox:
    """Runs `entry` ("package.module:function"), each time in a fresh child. One at a time."""

    def __init__(self, entry: str, nice: int = 0) -> None:
        self._plain = Zygote(entry, nice=nice)
        self._by_exit_code = {
            each.exit_code: Zygote(entry, each.always, each.sometimes, nice)
            for each in FRAMEWORKS.values()
        }
        self._idle_timers: dict[Zygote, threading.Timer] = {}

    def warm_up(self) -> None:
        """Begin the imports that the first run would otherwise wait for."""
        self._plain.start()

    def run(self, order: Order, seconds: float, cancelled: threading.Event | None = None) -> Exit:
        """When this returns or raises, the child can no longer touch its files."""
        for _ in range(_TRIES - 1):
            # A fault of its own is another signal. This came from an operator or the kernel.
            if (ending := self._try(order, seconds, cancelled)) != Exit(-signal.SIGKILL):
                return ending
            _empty(Path(order.writable))
        return self._try(order, seconds, cancelled)

    def close(self) -> None:
        """End the zygotes. A later run starts them again."""
        for zygote in (self._plain, *self._by_exit_code.values()):
            self._stop_idle_timer(zygote)
            zygote.close()

    def _try(self, order: Order, seconds: float, cancelled: threading.Event | None) -> Exit:
        ending = _watch(self._plain, order, seconds, cancelled)
        if (zygote := self._by_exit_code.get(ending.code)) is None:
            return ending
        _empty(Path(order.writable))
        self._stop_idle_timer(zygote)
        try:
            return _watch(zygote, order, seconds, cancelled)
        finally:
            self._idle_timers[zygote] = timer = threading.Timer(_IDLE_SECONDS, zygote.close)
            timer.daemon = True
            timer.start()

    def _stop_idle_timer(self, zygote: Zygote) -> None:
        if timer := self._idle_timers.pop(zygote, None):
            timer.cancel()
            timer.join()


def _watch(zygote: Zygote, order: Order, seconds: float, cancelled: threading.Event | None) -> Exit:
    # The pipe carries nothing: it closes when the child ends.
    ended, alive = Pipe(duplex=False)
    with alive:
        child = zygote.fork(order, [alive.fileno()], cancelled)
    started = time.monotonic()
    exceeded: Limit | None = None
    try:
        while not exceeded:
            if cancelled and cancelled.is_set():
                raise Abandoned
            if ended.poll(_WATCH_SECONDS):
                break
            if usage.seconds_of(child.pid, time.monotonic() - started) > seconds:
                exceeded = "time"
            elif usage.memory_of(child.pid) > order.memory:
                exceeded = "memory"
    finally:
        ended.close()
        code = child.end()
    return Exit(code, exceeded)


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
