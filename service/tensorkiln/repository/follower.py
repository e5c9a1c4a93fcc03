"""Brings one name in the catalog into line with its files."""

import logging
from pathlib import Path

from tensorkiln.documents import Options, Part, recipe_of
from tensorkiln.errors import (
    CompileLimit,
    Conflict,
    DeviceUnavailable,
    FormatNotInstalled,
    KilnError,
    StorageFull,
    Unavailable,
    listing,
)
from tensorkiln.facade import Facade
from tensorkiln.repository import layout
from tensorkiln.repository.config import CONFIG_FILE, Config
from tensorkiln.repository.layout import Source
from tensorkiln.repository.reading import StillChanging, parts_of, staged
from tensorkiln.store import Store
from tensorkiln.store.mirror import check_not_uploaded
from tensorkiln.store.routing import Routing
from tensorkiln.store.rows import Draft
from tensorkiln.store.versions import Version, content_of

log = logging.getLogger(__name__)

# A compile that failed for one of these may pass after a restart, and is tried once more.
_NOT_THE_MODELS_FAULT = {
    kind.code for kind in (CompileLimit, DeviceUnavailable, FormatNotInstalled, StorageFull)
}


class Follower:
    """It overrides the catalog only once for each change that it sees in the folder.

    Replicas may hold different folders for a while, as in a rolling upgrade, and would otherwise
    undo each other's work for ever.
    """

    def __init__(self, store: Store, name: str, max_upload: int) -> None:
        self._store = store
        self._mirror = store.catalog.mirror
        self._name = name
        self._max_upload = max_upload
        # By number (None for a loose file), the last draft that was acted on.
        self._drafts: dict[int | None, Draft] = {}
        self._hashed: dict[int | None, tuple[str, list[Part]]] = {}
        # The versions that this folder has held, or that the catalog had at the first look.
        self._removable: set[int] | None = None
        self._notes: list[str] | None = None
        self.lingering = False
        """A version's files are gone, and only `may_remove` keeps it."""
        self.hindered = False
        """Something outside the folder, such as a full disk, stopped an import."""
        self.refusal: str | None = None
        """The first reason why files that are there were not taken in."""

    def follow(self, paths: list[Path], *, may_remove: bool) -> None:
        """`paths` are those that go by the name. What goes wrong becomes a note on the model."""
        routing = self._store.catalog.routing(self._name)
        if self._removable is None:
            self._removable = set(routing.states)
        self.lingering = self.hindered = False
        self.refusal = None
        notes: list[str] = []
        try:
            held = self._import_all(paths, routing, notes)
            self._remove_others(held, may_remove, notes)
        except (KilnError, OSError) as error:
            notes.append(self._refuse(error))
        if notes != self._notes:
            for note in notes:
                if note not in (self._notes or ()):
                    log.warning("--models: %s: %s", self._name, note)
            if notes != self._store.catalog.routing(self._name).notes:
                self._mirror.note(self._name, notes)
            self._notes = notes

    def _import_all(self, paths: list[Path], routing: Routing, notes: list[str]) -> set[int]:
        """Return the numbers of the versions that are to stay."""
        if not paths:
            self._drafts.clear()
            return set()
        if len(paths) > 1:
            names = listing(path.name for path in paths)
            raise Conflict(f"{names} all go by this name, so none is imported; rename all but one")
        history = {each.number: each for each in self._store.catalog.history(self._name, "")}
        source = layout.loose_source(paths[0])
        if source is None:
            check_not_uploaded(routing)
            return self._import_numbered(paths[0], history, notes)
        newest = history[max(history)] if history else None
        draft = self._draft(None, source, Options(), None, newest)
        if routing.owner is None and _came_from(draft, list(history.values())):
            self._mirror.adopt(self._name)
        else:
            check_not_uploaded(routing)
        self._import(None, source, draft, newest)
        return set(self._store.catalog.routing(self._name).states)

    def _import_numbered(
        self, path: Path, history: dict[int, Version], notes: list[str]
    ) -> set[int]:
        config = Config(path)
        folders, left_out = layout.version_folders(path)
        notes += config.notes + left_out
        held: set[int] = set()
        sound = 0
        for number in filter(config.admits, folders):
            # A broken version takes no place among the latest, so the one before it stays.
            if sound == config.most_versions:
                break
            held.add(number)
            present = history.get(number)
            try:
                source = layout.version_source(folders[number], config)
                options = config.options(source.model.name)
                draft = self._draft(number, source, options, config.facade, present)
                self._import(number, source, draft, present)
            except (KilnError, OSError) as error:
                notes.append(self._refuse(error, f"version {number}: "))
                sound += present is not None and present.state == "ready"
            else:
                sound += present is None or present.state != "failed"
        if not held:
            notes.append("no version is served: they go in folders named 1, 2, ...")
        return held

    def _draft(
        self,
        number: int | None,
        source: Source,
        options: Options,
        facade: Facade | None,
        present: Version | None,
    ) -> Draft:
        """Files that were hashed before, by any process, are not read again."""
        stamp = source.stamp()
        if present and present.stamp == stamp:
            return Draft(options, present.parts, facade, stamp)
        if number not in self._hashed or self._hashed[number][0] != stamp:
            parts = parts_of(source, self._max_upload)
            if source.stamp() != stamp:
                raise StillChanging
            self._hashed[number] = stamp, parts
        return Draft(options, self._hashed[number][1], facade, stamp)

    def _import(
        self, number: int | None, source: Source, draft: Draft, present: Version | None
    ) -> None:
        is_news = self._drafts.get(number) != draft
        same_bytes = present is not None and content_of(present.parts) == content_of(draft.parts)
        same = present is not None and present.recipe == recipe_of(draft.parts, draft.options)
        in_use = present is not None and present.state == "ready"
        worth_retry = present and present.error and present.error.code in _NOT_THE_MODELS_FAULT
        if present and ((same and not worth_retry) or (in_use and same_bytes)):
            if is_news and (present.stamp, present.facade) != (draft.stamp, draft.facade):
                self._mirror.amend(present, draft)
        elif present is None or (is_news and not (in_use and number)):
            self._put(number, source, draft, present)
        self._drafts[number] = draft
        if number and in_use and not same_bytes:
            raise Conflict(
                "its files have changed, but it keeps serving as it was imported; "
                "put the new ones under a new number"
            )
        if number and in_use and not same:
            raise Conflict(
                f"it was compiled under an earlier {CONFIG_FILE}; copy it to a new number to "
                "compile it under this one"
            )

    def _put(self, number: int | None, source: Source, draft: Draft, over: Version | None) -> None:
        if number is not None:
            self._mirror.check_number(self._name, number, draft.parts)
        with staged(self._store, source, draft.parts) as files:
            if not self._mirror.put(self._name, number, draft, files, over):
                raise StillChanging
        log.info("--models: imported %s", source.model)

    def _remove_others(self, held: set[int], may_remove: bool, notes: list[str]) -> None:
        assert self._removable is not None
        self._removable |= held
        routing = self._store.catalog.routing(self._name)
        gone = (routing.states.keys() & self._removable) - held
        if routing.owner != "folder" or not gone:
            return
        states = {routing.states.get(number) for number in held}
        if states & {"queued", "compiling"}:
            return
        if held and "ready" not in states and gone.intersection(routing.ready):
            notes.append("the versions that left the folder stay until one that is there is ready")
            return
        for number in sorted(gone) if held else ():
            if alias := routing.alias_of(number):
                notes.append(f"version {number} has left the folder, but {alias!r} targets it")
                gone.remove(number)
        if gone and may_remove:
            self._mirror.remove(self._name, gone)
            log.info("--models: removed %s, versions %s", self._name, sorted(gone))
            self._removable -= gone
            self._notes = None
        self.lingering = bool(gone) and not may_remove

    def _refuse(self, error: KilnError | OSError, place: str = "") -> str:
        """Return the note, in words that show no path of the server's."""
        if isinstance(error, Unavailable):
            raise error
        self.hindered |= isinstance(error, StorageFull | OSError)
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"{Path(error.filename or 'a file').name!r} cannot be read: {error.strerror}"
        self.refusal = self.refusal or place + cause
        return place + cause


def _came_from(draft: Draft, history: list[Version]) -> bool:
    """Format 1 did not say where a version came from. A name is the folder's if it looks it."""
    file_name = draft.parts[0].filename
    imported = all(
        (each.parts[0].filename, each.options) == (file_name, Options()) for each in history
    )
    return bool(history) and imported and content_of(history[-1].parts) == content_of(draft.parts)
