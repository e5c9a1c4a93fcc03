"""Knows what is running, blames what crashed, and ends a process that cannot go on."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress

from tensorkiln.errors import Unavailable
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.serving.engines.flight_recorder import SLOTS, FlightRecorder, tag_of
from tensorkiln.settings import Settings
from tensorkiln.store import Store, quarantine

log = logging.getLogger(__name__)

# How long a process that has to restart goes on answering the requests that it has.
_DRAIN_SECONDS = 3


class Watchdog:
    def __init__(self, settings: Settings, store: Store, recorder: FlightRecorder) -> None:
        self.retiring: str | None = None
        """Why this process is about to restart."""
        self.terms: dict[str, float] = {}
        """When the quarantine of each recipe that is served here ends, if it does."""
        self._runs: dict[int, tuple[str | None, Cancel | None]] = {}
        self._free_slots = list(range(SLOTS))
        self._tags = recorder.slots()
        self._settings, self._store, self._recorder = settings, store, recorder
        self._cancelled_at: dict[Cancel, float] = {}

    def enter(self, recipe: str | None, cancel: Cancel | None) -> int:
        """Note that a run begins, and what is to blame should it go wrong.

        This and `leave` are on every run's path, and take no lock.
        """
        slot = self._free_slots.pop()
        self._tags[slot] = tag_of(recipe) if recipe else 0
        self._runs[slot] = recipe, cancel
        return slot

    def leave(self, slot: int) -> None:
        self._tags[slot] = 0
        del self._runs[slot]
        self._free_slots.append(slot)

    def blame_last_crash(self) -> None:
        """Call it before anything is loaded."""
        crash = self._recorder.last_crash()
        for prefix in crash.running:
            verb = "crashed the server" if crash.certain else "was running when the server died"
            self.confine(prefix, f"it {verb} ({crash.cause})", certain=crash.certain)
        self._recorder.clear()

    def confine(self, recipe: str, reason: str, *, certain: bool) -> None:
        log.warning("the engine %s moves to a confined child: %s", recipe[:12], reason)
        seconds = None if certain else self._settings.probation
        try:
            quarantine.impose(self._store.database, recipe, reason, seconds)
        except Exception:
            log.exception("that could not be recorded")

    def end_terms(self) -> None:
        for recipe, until in list(self.terms.items()):
            if until < time.time():
                with suppress(Unavailable):
                    self._store.catalog.announce(recipe)
                    del self.terms[recipe]

    def check_runs(self) -> None:
        """A thread cannot be killed, so a run that ignores its cancel costs the process."""
        now, grace = time.monotonic(), self._settings.grace
        runs = list(self._runs.values())
        cancelled = {c: recipe for recipe, c in runs if recipe and c and c.requested}
        self._cancelled_at = {cancel: self._cancelled_at.get(cancel, now) for cancel in cancelled}
        for cancel, recipe in cancelled.items():
            if now - self._cancelled_at[cancel] > grace:
                reason = f"a run went on for {grace:g} s after it was cancelled"
                self.retire(recipe, reason, certain=True)

    def retire(self, recipe: str, reason: str, *, certain: bool) -> None:
        """Stop taking requests and leave. Connections wait for the supervisor's replacement."""
        if self.retiring:
            return
        self.retiring = reason
        log.error("this process restarts: %s", reason)
        self.confine(recipe, reason, certain=certain)
        self._recorder.note_retirement()
        deadline = threading.Timer(_DRAIN_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()
        os.kill(os.getpid(), signal.SIGTERM)
