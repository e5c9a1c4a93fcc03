"""Looks at the folder of `--models` again and again, and says when each model is to be followed.

It polls, since network and container volumes send no events.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeAlias

from tensorkiln.documents import check_name
from tensorkiln.errors import InvalidRequest, Unavailable
from tensorkiln.repository import layout
from tensorkiln.repository.follower import Findings, Follower
from tensorkiln.repository.reading import StillChanging
from tensorkiln.store import Store

log = logging.getLogger(__name__)

Stamps: TypeAlias = dict[Path, layout.Stamp]
"""Of the paths that go by one name and hold a model."""

QUIET_SECONDS = 2.0
"""Files that have not changed for this long are taken to be whole."""
GRACE_SECONDS = 5.0
"""Files that are back within this time were never gone."""
_RETRY_SECONDS = 30.0
_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.5, 30
# A folder of thousands of models takes long to look at, and is looked at less often.
_REST_PER_WORK = 10
_MOST_RACES = 5
_MISSING = "the folder is missing or holds no model; those that came from it keep serving"


@dataclass
class _Watched:
    follower: Follower
    stamps: Stamps | None = None
    since: float = 0
    """When the stamps last changed."""
    due: float = 0


class Watcher:
    def __init__(self, store: Store, folder: Path, max_upload: int) -> None:
        self._store = store
        self._folder = folder
        self._max_upload = max_upload
        self._watched: dict[str, _Watched] = {}
        # The names that the folder held in an earlier run, until it has been seen.
        self._inherited: list[str] = []
        self._revision = 0
        self._complaints: set[str] = set()

    def run(self, on_loaded: Callable[[], None]) -> NoReturn:
        while not self._try(self.load):
            time.sleep(_POLL_SECONDS)
        on_loaded()
        while True:
            start = time.thread_time()
            self._try(self.look)
            rest = (time.thread_time() - start) * _REST_PER_WORK
            time.sleep(min(max(rest, _POLL_SECONDS), _LONGEST_POLL_SECONDS))

    def load(self) -> None:
        """Import what is there, but for files that keep changing."""
        self._inherited = self._store.mirror.names()
        self.look(first=True)
        now = time.monotonic()
        dues = (each.due for each in self._watched.values() if each.stamps)
        if soon := [due for due in dues if due <= now + QUIET_SECONDS]:
            time.sleep(max(0, max(soon) - now))
            self.look()

    def look(self, *, first: bool = False) -> None:
        found = self._scan()
        if not found:
            # A volume that is not mounted looks like this, and must cost no model.
            for each in self._watched.values():
                each.stamps = None
            if self._watched or self._inherited:
                self._complain(_MISSING)
            return
        if (self._folder / "models.config").exists():
            self._complain("models.config is not read: all versions are served; labels are aliases")
        self._note_changes_in_catalog()
        for name in dict.fromkeys([*found, *self._watched, *self._inherited]):
            if name not in self._watched:
                self._watched[name] = _Watched(Follower(self._store, name, self._max_upload))
            watched, stamps = self._watched[name], found.get(name, {})
            if stamps != watched.stamps:
                # The files' clock may be another machine's, so it is trusted only at the start.
                since = time.monotonic() - (_quiet_for(stamps) if first and stamps else 0)
                watched.stamps, watched.since, watched.due = stamps, since, since + QUIET_SECONDS
            if time.monotonic() >= watched.due:
                with suppress(StillChanging):
                    self._follow(name, watched, list(stamps))
        self._inherited = []
        self._complaints.discard(_MISSING)

    def _try(self, step: Callable[[], None]) -> bool:
        try:
            step()
            return True
        except Unavailable:
            pass  # The store has logged it.
        except Exception:
            self._complain("the folder cannot be followed", exc_info=True)
        return False

    def _scan(self) -> dict[str, Stamps]:
        found: dict[str, Stamps] = {}
        for name, paths in layout.find_models(self._folder).items():
            if stamps := _stamps_of(paths):
                try:
                    found[check_name(name)] = stamps
                except InvalidRequest as error:
                    shown = bytes(paths[0]).decode(errors="backslashreplace")
                    self._complain(f"{shown} was not loaded: {error}")
        return found

    def _note_changes_in_catalog(self) -> None:
        """A compile that ends, or an alias that goes, may free a version to be removed."""
        changes = self._store.catalog.changed_since(self._revision)
        self._revision = max(changes.values(), default=self._revision)
        for name in changes.keys() & self._watched.keys():
            watched = self._watched[name]
            watched.due = min(watched.due, watched.since + QUIET_SECONDS)

    def _follow(self, name: str, watched: _Watched, paths: list[Path]) -> None:
        now, grace_ends = time.monotonic(), watched.since + GRACE_SECONDS
        try:
            findings = watched.follower.follow(paths, may_remove=now >= grace_ends)
        except (StillChanging, Unavailable):
            raise
        except Exception:
            log.exception("--models: %s cannot be followed", name)
            findings = Findings(hindered=True)
        if findings.hindered:
            watched.due = now + _RETRY_SECONDS
        elif findings.lingering:
            watched.due = grace_ends
        elif paths:
            watched.due = math.inf
        else:
            del self._watched[name]

    def _complain(self, message: str, exc_info: bool = False) -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.error("--models: %s", message, exc_info=exc_info)


def take_in(store: Store, folder: Path, max_upload: int, name: str) -> str | None:
    """Import what the folder holds of one model now. Return why some of it was not, if so."""
    paths = layout.find_models(folder).get(name, [])
    if not (stamps := _stamps_of(paths)):
        return None
    follower = Follower(store, check_name(name), max_upload)
    time.sleep(QUIET_SECONDS - _quiet_for(stamps))
    # A watcher wakes for the same files at the same moment, and may win the race to import them.
    for _ in range(_MOST_RACES):
        if _stamps_of(paths) == stamps:
            with suppress(StillChanging):
                return follower.follow(list(stamps), may_remove=False).refusal
    return "its files are still changing"


def _stamps_of(paths: list[Path]) -> Stamps:
    return {path: stamp for path in paths if (stamp := _stamp_of(path))}


def _stamp_of(path: Path) -> layout.Stamp | None:
    try:
        return layout.stamp_of(path)
    except OSError as error:
        # Not the same as gone. If it lasts, the follower meets the error too and reports it.
        return layout.Stamp(str(error), 0)


def _quiet_for(stamps: Stamps) -> float:
    """How long the files have been unchanged, by their own clock and up to `QUIET_SECONDS`."""
    age = time.time() - max(stamp.changed_at for stamp in stamps.values())
    return min(max(age, 0), QUIET_SECONDS)
