"""`tensorkiln serve`: starts the API and compile processes, and restarts any that dies."""

import logging
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from tensorkiln import logs
from tensorkiln.api.access import is_loopback, with_admin_key
from tensorkiln.errors import KilnError
from tensorkiln.repository.watcher import Watcher
from tensorkiln.serving import counters
from tensorkiln.serving.flight_recorder import FlightRecorder
from tensorkiln.settings import Settings
from tensorkiln.store import Store
from tensorkiln.store.migrate import migrate

log = logging.getLogger(__name__)

# By name, so that each process imports only what it runs.
_API, _WORKER = "tensorkiln.api.server:run_api", "tensorkiln.worker:run_worker"
_BUILDER = "tensorkiln.worker:run_builder"
_STOP_SECONDS = 25
# A process that keeps dying young waits twice as long each time.
_HEALTHY_SECONDS, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 0.25, 15
# By default glibc hands large blocks back at once, and every large request then pays more to fault
# its pages in again than to be parsed.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}


def serve(settings: Settings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # It stays open here, so connections wait out a restart instead of being refused.
    listener = _listen(settings.host, settings.port)
    address, port = listener.getsockname()[:2]
    grpc_listener = None if settings.grpc_port is None else _listen(address, settings.grpc_port)
    migrate(settings)
    settings = with_admin_key(settings, address)
    if is_loopback(address):
        settings = settings.model_copy(update={"allow_unconfined": True})
    starting = _follow_models(settings)

    # Every connection and every confined model takes descriptors, and the usual soft limit is low.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.environ.update(_MALLOC | dict(os.environ))
    children = [
        _Child(_API, settings, listener, grpc_listener, starting, boards, recorder=FlightRecorder())
        for boards in counters.boards(settings.workers)
    ]
    children.append(_Child(_BUILDER if settings.no_compile else _WORKER, settings))
    if grpc_listener:
        log.info("serving gRPC on port %d", grpc_listener.getsockname()[1])
    log.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    try:
        _supervise(children)
    except KeyboardInterrupt:
        listener.close()
        if grpc_listener:
            grpc_listener.close()
    finally:
        _stop([child.process for child in children])


def _follow_models(settings: Settings) -> list[tuple[str, int]]:
    """Import what `--models` holds, and go on following it. Return the versions that it holds."""
    if settings.models is None:
        return []
    watcher = Watcher(Store(settings), settings.models, settings.max_upload)
    watcher.load()
    starting = watcher.versions()
    threading.Thread(target=watcher.run, daemon=True).start()
    return starting


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise KilnError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def _supervise(children: list["_Child"]) -> NoReturn:
    while True:
        pauses = [child.due - time.monotonic() for child in children if child.due]
        running = [child.process.sentinel for child in children if not child.due]
        wait(running, min(pauses, default=None))
        for child in children:
            child.revive()


class _Child:
    def __init__(
        self, entry: str, *arguments: object, recorder: FlightRecorder | None = None
    ) -> None:
        self._entry, self._arguments, self._recorder = entry, arguments, recorder
        self._pause = 0.0
        self._start()

    def _start(self) -> None:
        self.due: float | None = None
        """When to start it again, while it is dead."""
        self.process = multiprocessing.get_context("spawn").Process(
            target=_run,
            args=(self._entry, *self._arguments),
            kwargs={"recorder": self._recorder} if self._recorder else {},
        )
        self.process.start()
        self._started = time.monotonic()

    def revive(self) -> None:
        if not self.due and not self.process.is_alive():
            self._mourn()
        if self.due and time.monotonic() >= self.due:
            self._start()

    def _mourn(self) -> None:
        now, code = time.monotonic(), self.process.exitcode or 0
        if self._recorder:
            self._recorder.note_exit(code)
        # A model that is to blame gets confined, and a wait would only punish the others.
        cured = self._recorder and self._recorder.blames_a_model()
        if cured or now - self._started > _HEALTHY_SECONDS:
            self._pause = 0
        log.error("%s ended with code %d; restarting it in %g s", self._entry, code, self._pause)
        self.due = now + self._pause
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)


def _stop(processes: list[BaseProcess]) -> None:
    """Let them drain, unless that takes too long or a second signal says not to."""
    deadline = time.monotonic() + _STOP_SECONDS
    with suppress(KeyboardInterrupt):
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    for process in processes:
        process.kill()


def _run(entry: str, settings: Settings, *arguments: object, **options: object) -> None:
    # Ctrl-C is for the supervisor alone, which passes it on once.
    os.setpgid(0, 0)
    logs.configure(settings)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    pkgutil.resolve_name(entry)(settings, *arguments, **options)


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
