"""The parent's side of the sandbox."""

import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tensorkiln.sandbox.child import Order
from tensorkiln.sandbox.frameworks import BY_EXIT_CODE, FRAMEWORKS
from tensorkiln.sandbox.zygote import Exit

# The child inherits these and no others, so that no key or credential reaches it.
_INHERITED = ("LD_LIBRARY_PATH", "LOCPATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_FIXED = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LC_ALL": "C.UTF-8",
}
_ZYGOTE = "tensorkiln.sandbox.zygote"
# A zygote with a framework holds some 300 MB, which an idle server is to give back.
_IDLE_SECONDS = 60
_TRIES = 3


class Abandoned(Exception):
    """The run was stopped from outside and says nothing about its job."""


class Sandbox:
    """Runs `entry` ("package.module:function"), each time in a fresh confined child."""

    def __init__(self, entry: str, nice: int = 0) -> None:
        self._plain = _Zygote(entry, nice)
        self._with_framework = {name: _Zygote(entry, nice, name) for name in FRAMEWORKS}
        self._plain.start()

    def run(self, order: Order, cancelled: threading.Event) -> Exit:
        """When this returns or raises, the child is dead and can no longer touch its files."""
        for _ in range(_TRIES - 1):
            # A fault of its own is another signal. This came from an operator or the kernel.
            if (ending := self._run(order, cancelled)) != Exit(-signal.SIGKILL):
                return ending
            _empty(Path(order.writable))
        return self._run(order, cancelled)

    def _run(self, order: Order, cancelled: threading.Event) -> Exit:
        ending = self._plain.run(order, cancelled)
        if framework := BY_EXIT_CODE.get(ending.code):
            _empty(Path(order.writable))
            zygote = self._with_framework[framework]
            ending = zygote.run(order, cancelled)
            zygote.close_if_idle_for(_IDLE_SECONDS)
        return ending

    def close(self) -> None:
        for zygote in (self._plain, *self._with_framework.values()):
            zygote.close()


class _Zygote:
    def __init__(self, entry: str, nice: int, framework: str = "") -> None:
        self._arguments = (entry, str(nice), framework)
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: threading.Timer | None = None

    def start(self) -> subprocess.Popen[bytes]:
        self._stop_timer()
        if self._process is None or self._process.poll() is not None:
            self._kill()
            pipe = subprocess.PIPE
            self._process = start_python(
                _ZYGOTE, *self._arguments, stdin=pipe, stdout=pipe, bufsize=0
            )
        return self._process

    def run(self, order: Order, cancelled: threading.Event) -> Exit:
        process = self.start()
        orders, exits = process.stdin, process.stdout
        assert orders and exits
        with suppress(BrokenPipeError):
            orders.write(msgspec.json.encode(order) + b"\n")
        while not cancelled.is_set():
            if select.select([exits], [], [], 0.2)[0]:
                if line := exits.readline():
                    return msgspec.json.decode(line, type=Exit)
                break
        self._kill()
        raise Abandoned

    def close_if_idle_for(self, seconds: float) -> None:
        self._idle = threading.Timer(seconds, self._kill)
        self._idle.daemon = True
        self._idle.start()

    def close(self) -> None:
        self._stop_timer()
        self._kill()

    def _stop_timer(self) -> None:
        if self._idle:
            self._idle.cancel()
            self._idle.join()

    def _kill(self) -> None:
        if process := self._process:
            with process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            self._process = None


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def start_python(*arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return subprocess.Popen(
        # -P keeps the working folder off sys.path, all of which the child may read.
        [sys.executable, "-P", "-m", *arguments],
        env=inherited | _FIXED,
        start_new_session=True,
        **options,
    )
