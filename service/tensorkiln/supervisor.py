"""`tensorkiln serve`: starts the API and compile processes, and restarts any that dies."""

import logging
import multiprocessing
import os
import pkgutil
import signal
import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from tensorkiln.api.access import is_loopback, with_admin_key
from tensorkiln.errors import KilnError
from tensorkiln.settings import Settings
from tensorkiln.store import Store
from tensorkiln.store.folder import load_folder
from tensorkiln.store.migrate import migrate

log = logging.getLogger(__name__)

# By name, so that each process imports only what it runs.
_API, _WORKER = "tensorkiln.api.server:run_api", "tensorkiln.worker:run_worker"
_BUILDER = "tensorkiln.worker:run_builder"
_STOP_SECONDS = 25
_RESTART_SECONDS = 1
# By default glibc hands large blocks back at once, and every large request then pays more to fault
# its pages in again than to be parsed.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tensorkiln").setLevel(logging.INFO)


def serve(settings: Settings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # It stays open here, so connections wait out a restart instead of being refused.
    listener = _listen(settings.host, settings.port)
    address, port = listener.getsockname()[:2]
    migrate(settings)
    settings = with_admin_key(settings, address)
    if is_loopback(address):
        settings = settings.model_copy(update={"allow_unconfined": True})
    starting = load_folder(Store(settings), settings.models) if settings.models else []

    os.environ.update(_MALLOC | dict(os.environ))
    children = [_Child(_API, settings, listener, starting) for _ in range(settings.workers)]
    children.append(_Child(_BUILDER if settings.no_compile else _WORKER, settings))
    log.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    try:
        while True:
            wait([child.process.sentinel for child in children])
            for child in children:
                child.revive()
    except KeyboardInterrupt:
        listener.close()
    finally:
        _stop([child.process for child in children])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise KilnError(f"cannot listen on {host} port {port}: {error.strerror}") from None


class _Child:
    def __init__(self, entry: str, *arguments: object) -> None:
        self._entry, self._arguments = entry, arguments
        self._start()

    def revive(self) -> None:
        if not self.process.is_alive():
            log.error("%s ended with code %s; restarting it", self._entry, self.process.exitcode)
            time.sleep(max(0, self._started + _RESTART_SECONDS - time.monotonic()))
            self._start()

    def _start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.process = spawn.Process(target=_run, args=(self._entry, *self._arguments))
        self.process.start()
        self._started = time.monotonic()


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


def _run(entry: str, *arguments: object) -> None:
    # Ctrl-C is for the supervisor alone, which passes it on once.
    os.setpgid(0, 0)
    configure_logging()
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    pkgutil.resolve_name(entry)(*arguments)


def _leave_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
