"""What the engines of one API process share, and the thread that looks after them."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tensorkiln import machine
from tensorkiln.runtimes import ort
from tensorkiln.serving import memory
from tensorkiln.serving.flight_recorder import FlightRecorder
from tensorkiln.serving.pool import Pool
from tensorkiln.serving.watchdog import Watchdog
from tensorkiln.settings import Settings
from tensorkiln.store import Store, quarantine

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# Giving memory back makes the next runs fault it in again, so it waits for a reason or a lull.
_TIDY_SECONDS, _LULL_SECONDS = 1, 10
# Parsing JSON takes several times the size of the text.
_REQUEST_GROWTH = 8


class Residence:
    def __init__(
        self, settings: Settings, store: Store, cores: int, recorder: FlightRecorder
    ) -> None:
        self.settings, self.cores = settings, cores
        self.pool = Pool(settings.memory_budget // settings.workers)
        self.watchdog = Watchdog(settings, store, recorder)
        self.errands = ThreadPoolExecutor(8, thread_name_prefix="loader")
        arena = settings.run_memory // settings.workers
        # Bounded, or in a small container the kernel's killer would come before the ceiling.
        parsing = min(_REQUEST_GROWTH * settings.max_request, machine.memory_bytes() // 8)
        self.ceiling = memory.Ceiling(arena + settings.max_queue_bytes + parsing, cores)
        self.untidy = False
        """Something has been freed that the system should get back."""
        self.terms: dict[str, float] = {}
        """When the quarantine of each recipe that is served here ends, if it does."""
        self._store = store
        self._tidied_at = time.monotonic()
        ort.share_arena(arena)
        self.watchdog.blame_last_crash()
        threading.Thread(target=self._look_after, name="residence", daemon=True).start()

    def _look_after(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            try:
                self.watchdog.check_runs()
                self._tidy()
                self._end_terms()
            except Exception:
                log.exception("looking after the engines failed; it will be tried again")

    def _tidy(self) -> None:
        now = time.monotonic()
        lull = self._tidied_at < self.pool.used_at < now - _LULL_SECONDS
        if lull or (self.untidy and now > self._tidied_at + _TIDY_SECONDS):
            self.untidy, self._tidied_at = False, now
            memory.give_back()
            if not self.watchdog.runs:
                self.ceiling.lower()

    def _end_terms(self) -> None:
        for recipe, until in list(self.terms.items()):
            if until < time.time():
                quarantine.announce_end(self._store.database, recipe)
                del self.terms[recipe]
