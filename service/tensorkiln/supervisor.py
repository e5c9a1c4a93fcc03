"""`tensorkiln serve`: starts the API and compile processes, and restarts any that dies."""

import gc
import logging
import multiprocessing
import os
import pkgutil
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from tensorkiln import logs
from tensorkiln.api.access import is_loopback
from tensorkiln.api.admin_key import with_admin_key
from tensorkiln.errors import KilnError
from tensorkiln.serving import counters
from tensorkiln.serving.engines.flight_recorder import FlightRecorder
from tensorkiln.settings import Settings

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

    _prepare_inheritance()
    # The pipe carries nothing: it closes when the first import of `--models` has ended.
    importing, importer = multiprocessing.Pipe(duplex=False)
    # They do their imports while the store is being prepared.
    apis = [
        _Child(_API, listener, grpc_listener, importing, boards, recorder=FlightRecorder())
        for boards in counters.boards(settings.workers)
    ]
    children = list(apis)
    try:
        settings = _prepare_store(settings, address)
        for api in apis:
            api.begin(settings)
        children.append(worker := _Child(_BUILDER if settings.no_compile else _WORKER))
        worker.begin(settings)
        _follow_models(settings, importer.close)
        if grpc_listener:
            log.info("serving gRPC on port %d", grpc_listener.getsockname()[1])
        log.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        _supervise(children)
    except KeyboardInterrupt:
        listener.close()
        if grpc_listener:
            grpc_listener.close()
    finally:
        _stop([child.process for child in children])


def _prepare_inheritance() -> None:
    # Every connection and every confined model takes descriptors, and the usual soft limit is low.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.environ.update(_MALLOC | dict(os.environ))


def _prepare_store(settings: Settings, address: str) -> Settings:
    """Migrate the store, and return the settings that follow from it and from the address."""
    # Imported late, so that the API processes start sooner.
    from tensorkiln.store.migrate import migrate

    migrate(settings)
    settings = with_admin_key(settings, address)
    if is_loopback(address):
        return settings.model_copy(update={"allow_unconfined": True})
    return settings


def _follow_models(settings: Settings, on_loaded: Callable[[], None]) -> None:
    """On a thread from the start: a large folder takes minutes, and health has to answer."""
    if settings.models:
        from tensorkiln.repository.watcher import Watcher
        from tensorkiln.store import Store

        watcher = Watcher(Store(settings), settings.models, settings.max_upload)
        threading.Thread(target=watcher.run, args=(on_loaded,), daemon=True).start()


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
            child.restart_if_due()


class _Child:
    """A process that imports its entry point at once, and calls it once it is told to `begin`."""

    def __init__(
        self, entry: str, *inherited: object, recorder: FlightRecorder | None = None
    ) -> None:
        """`inherited` is what only a start can hand on: sockets and shared memory."""
        self._entry, self._recorder = entry, recorder
        self._inherited = (*inherited, recorder) if recorder else inherited
        self._pause = 0.0
        self._start()

    def begin(self, settings: Settings) -> None:
        """The entry point gets these, and then what is inherited."""
        self._settings = settings
        with self._pipe, suppress(BrokenPipeError):
            self._pipe.send(settings)

    def _start(self) -> None:
        self.due: float | None = None
        """When to start it again, while it is dead."""
        spawn = multiprocessing.get_context("spawn")
        theirs, self._pipe = spawn.Pipe(duplex=False)
        self.process = spawn.Process(target=_run, args=(self._entry, theirs, *self._inherited))
        with theirs:
            self.process.start()
        self._started = time.monotonic()

    def restart_if_due(self) -> None:
        if not self.due and not self.process.is_alive():
            self._schedule_restart()
        if self.due and time.monotonic() >= self.due:
            self._start()
            self.begin(self._settings)

    def _schedule_restart(self) -> None:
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


def _run(entry: str, pipe: Connection, *inherited: object) -> None:
    # Ctrl-C is for the supervisor alone, which passes it on once.
    os.setpgid(0, 0)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    # Imports make next to no garbage, and the collector would walk all that they make many times.
    gc.disable()
    main = pkgutil.resolve_name(entry)
    gc.freeze()
    gc.enable()
    with pipe:
        settings = pipe.recv()
    logs.configure(settings)
    main(settings, *inherited)


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
