"""Brings one name in the catalog into line with its files."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from tensorkiln.documents import Options
from tensorkiln.errors import Conflict, KilnError, StorageFull, Unavailable, listing
from tensorkiln.repository import layout
from tensorkiln.repository.config import Config
from tensorkiln.repository.importer import Importer
from tensorkiln.repository.layout import Source
from tensorkiln.store import Store
from tensorkiln.store.routing import Routing
from tensorkiln.store.versions import Draft, Version

log = logging.getLogger(__name__)


@dataclass
class Findings:
    """What one pass over a model's files came upon."""

    notes: list[str] = field(default_factory=list)
    refusal: str | None = None
    """The first reason why files that are there were not taken in."""
    hindered: bool = False
    """Something outside the folder, such as a full disk, stopped an import."""
    lingering: bool = False
    """A version's files are gone, and only `may_remove` keeps it."""

    def refuse(self, error: KilnError | OSError, place: str = "") -> None:
        """Note it, in words that show no path of the server's. An outage is no finding."""
        if isinstance(error, Unavailable):
            raise error
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"{Path(error.filename or 'a file').name!r} cannot be read: {error.strerror}"
        self.notes.append(place + cause)
        self.refusal = self.refusal or place + cause
        self.hindered |= isinstance(error, StorageFull | OSError)


class Follower:
    def __init__(self, store: Store, name: str, max_upload: int) -> None:
        self._store, self._name, self._max_upload = store, name, max_upload
        self._importers: dict[int | None, Importer] = {}
        # The versions that this folder has held, or that the catalog had at the first look.
        self._removable = set(self._routing().states)
        self._notes: list[str] | None = None

    def follow(self, paths: list[Path], *, may_remove: bool) -> Findings:
        """`paths` are those that go by the name. What goes wrong becomes a note on the model."""
        findings = Findings()
        try:
            held = self._import(paths, findings)
            self._remove_others(held, may_remove, findings)
        except (KilnError, OSError) as error:
            findings.refuse(error)
        self._publish(findings.notes)
        return findings

    def _import(self, paths: list[Path], findings: Findings) -> set[int]:
        """Return the numbers of the versions that are to stay."""
        if not paths:
            self._importers.clear()
            return set()
        if len(paths) > 1:
            names = listing(path.name for path in paths)
            raise Conflict(f"{names} all go by this name, so none is imported; rename all but one")
        if source := layout.loose_source(paths[0]):
            self._import_loose(source)
            return set(self._routing().states)
        return self._import_numbered(paths[0], findings)

    def _import_loose(self, source: Source) -> None:
        routing, history = self._routing(), self._store.catalog.history(self._name)
        importer, newest = self._importer(None), history[-1] if history else None
        draft = importer.draft(source, Options(), None, newest)
        if routing.owner is None and _came_from(draft, history):
            self._store.mirror.adopt(self._name)
        else:
            routing.check_open_to_folder()
        importer.take(source, draft, newest)

    def _import_numbered(self, path: Path, findings: Findings) -> set[int]:
        self._routing().check_open_to_folder()
        history = {each.number: each for each in self._store.catalog.history(self._name)}
        config = Config(path)
        folders, left_out = layout.version_folders(path)
        findings.notes += config.notes + left_out
        held: set[int] = set()
        sound = 0
        for number in filter(config.admits, folders):
            # A broken version takes no place among the latest, so the one before it stays.
            if sound == config.most_versions:
                break
            held.add(number)
            importer, present = self._importer(number), history.get(number)
            try:
                source = layout.version_source(folders[number], config)
                options = config.options(source.model.name)
                draft = importer.draft(source, options, config.facade, present)
                importer.take(source, draft, present)
            except (KilnError, OSError) as error:
                findings.refuse(error, f"version {number}: ")
                sound += present is not None and present.state == "ready"
            else:
                sound += present is None or present.state != "failed"
        if not held:
            findings.notes.append("no version is served: they go in folders named 1, 2, ...")
        return held

    def _remove_others(self, held: set[int], may_remove: bool, findings: Findings) -> None:
        self._removable |= held
        routing, notes = self._routing(), findings.notes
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
            self._store.mirror.remove(self._name, gone)
            log.info("--models: removed %s, versions %s", self._name, sorted(gone))
            self._removable -= gone
            # The catalog drops a model's notes with its last version.
            self._notes = None
        findings.lingering = bool(gone) and not may_remove

    def _publish(self, notes: list[str]) -> None:
        """Only when they have changed here, for the reason that `Importer` gives."""
        if notes == self._notes:
            return
        for note in notes:
            if note not in (self._notes or ()):
                log.warning("--models: %s: %s", self._name, note)
        if notes != self._routing().notes:
            self._store.mirror.note(self._name, notes)
        self._notes = notes

    def _importer(self, number: int | None) -> Importer:
        fresh = Importer(self._store, self._name, number, self._max_upload)
        return self._importers.setdefault(number, fresh)

    def _routing(self) -> Routing:
        return self._store.catalog.routing(self._name)


def _came_from(draft: Draft, history: list[Version]) -> bool:
    """Format 1 did not say where a version came from. A name is the folder's if it looks it."""
    file_name = draft.parts[0].filename
    imported = all(
        (each.parts[0].filename, each.options) == (file_name, Options()) for each in history
    )
    return bool(history) and imported and history[-1].content == draft.content
