"""Looks at the folder of `--models` again and again, and says when each model is to be followed.

It polls, since network and container volumes send no events.
"""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tensorkiln.documents import check_name
from tensorkiln.errors import InvalidRequest, Unavailable
from tensorkiln.repository import layout
from tensorkiln.repository.follower import Follower
from tensorkiln.repository.reading import StillChanging
from tensorkiln.store import Store

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0
"""Files that have not changed for this long are taken to be whole."""
GRACE_SECONDS = 5.0
"""Files that are back within this time were never gone."""
_RETRY_SECONDS = 30.0
_POLL_SECONDS = 0.5
# A folder of thousands of models takes long to look at, and is looked at less often.
_REST_PER_WORK = 10
_MISSING = "the folder is missing or holds no model; those that came from it keep serving"


@dataclass
class _Watched:
    follower: Follower
    stamps: dict[Path, str] | None = None
    since: float = 0
    """When the stamps last changed."""
    due: float = 0
    followed: bool = False
    """Whether the catalog has been brought into line with these stamps."""


class Watcher:
    def __init__(
        self, store: Store, folder: Path, max_upload: int, only: str | None = None
    ) -> None:
        """With `only`, it looks at that one model, and removes nothing."""
        self._store = store
        self._folder = folder
        self._max_upload = max_upload
        self._only = only
        self._watched: dict[str, _Watched] = {}
        # The names that the folder held in an earlier run, until it has been seen.
        self._inherited: list[str] = []
        self._is_first_look = True
        self._revision = 0
        self._complaints: set[str] = set()

    def load(self) -> None:
        """Import what is there, but for files that keep changing."""
        if self._only is None:
            self._inherited = self._store.catalog.mirror.names()
        self.look()
        self._is_first_look = False
        now = time.monotonic()
        dues = (each.due for each in self._watched.values() if each.stamps)
        if soon := [due for due in dues if due <= now + QUIET_SECONDS]:
            time.sleep(max(0, max(soon) - now))
            self.look()

    def refusal(self, name: str) -> str | None:
        """Why some of a model's files were not taken in."""
        if name not in self._watched:
            return None
        watched = self._watched[name]
        return watched.follower.refusal if watched.followed else "its files are still changing"

    def run(self, on_loaded: Callable[[], None]) -> NoReturn:
        while not self._try(self.load):
            time.sleep(_POLL_SECONDS)
        on_loaded()
        while True:
            start = time.thread_time()
            self._try(self.look)
            time.sleep(min(30, max(_POLL_SECONDS, (time.thread_time() - start) * _REST_PER_WORK)))

    def _try(self, step: Callable[[], None]) -> bool:
        try:
            step()
            return True
        except Unavailable:
            pass
        except Exception:
            self._complain("the folder cannot be followed", exc_info=True)
        return False

    def look(self) -> None:
        found = self._scan()
        if not found:
            # A volume that is not mounted looks like this, and must cost no model.
            for each in self._watched.values():
                each.stamps = None
            if self._only is None and (self._watched or self._inherited):
                self._complain(_MISSING)
            return
        self._note_changes_in_catalog()
        for name in dict.fromkeys([*found, *self._watched, *self._inherited]):
            if name not in self._watched:
                self._watched[name] = _Watched(Follower(self._store, name, self._max_upload))
            self._visit(name, self._watched[name], found.get(name, {}))
        self._inherited = []
        self._complaints.discard(_MISSING)

    def _scan(self) -> dict[str, dict[Path, layout.Stamp]]:
        candidates = layout.find_models(self._folder)
        if candidates and self._only is None and (self._folder / "models.config").exists():
            self._complain("models.config is not read: all versions are served; labels are aliases")
        found: dict[str, dict[Path, layout.Stamp]] = {}
        for name, paths in candidates.items():
            if self._only in (None, name):
                stamps = {path: stamp for path in paths if (stamp := _stamp_of(path))}
                if stamps and self._is_valid(name, paths[0]):
                    found[name] = stamps
        return found

    def _is_valid(self, name: str, path: Path) -> bool:
        try:
            check_name(name)
        except InvalidRequest as error:
            self._complain(f"{path} was not loaded: {error}")
            return False
        return True

    def _note_changes_in_catalog(self) -> None:
        """A compile that ends, or an alias that goes, may free a version to be removed."""
        changes = self._store.catalog.changed_since(self._revision)
        self._revision = max(changes.values(), default=self._revision)
        for name in changes.keys() & self._watched.keys():
            watched = self._watched[name]
            watched.due = min(watched.due, watched.since + QUIET_SECONDS)

    def _visit(self, name: str, watched: _Watched, stamps: dict[Path, layout.Stamp]) -> None:
        now, digests = time.monotonic(), {path: stamp.digest for path, stamp in stamps.items()}
        if digests != watched.stamps:
            watched.stamps, watched.since, watched.followed = digests, now, False
            if stamps and self._is_first_look:
                # The files' clock may be another machine's, so it is trusted only at the start.
                age = time.time() - max(stamp.changed_at for stamp in stamps.values())
                watched.since -= min(max(age, 0), QUIET_SECONDS)
            watched.due = watched.since + QUIET_SECONDS
        if now < watched.due:
            return
        follower, grace_ends = watched.follower, watched.since + GRACE_SECONDS
        try:
            follower.follow(list(stamps), may_remove=self._only is None and now >= grace_ends)
        except StillChanging:
            return
        except Unavailable:
            raise
        except Exception:
            log.exception("--models: %s cannot be followed", name)
            follower.hindered = True
        watched.followed = True
        if follower.hindered:
            watched.due = now + _RETRY_SECONDS
        elif follower.lingering:
            watched.due = grace_ends
        elif stamps:
            watched.due = math.inf
        else:
            del self._watched[name]

    def _complain(self, message: str, exc_info: bool = False) -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.error("--models: %s", message, exc_info=exc_info)


def _stamp_of(path: Path) -> layout.Stamp | None:
    try:
        return layout.stamp_of(path)
    except OSError as error:
        # Not the same as gone. If it lasts, the follower meets the error too and reports it.
        return layout.Stamp(str(error), 0)
