"""The catalog's side of `--models`: the writes by which a name follows its folder.

Several processes may follow one folder. Each write checks again that it is needed, so that whoever
comes second changes nothing.
"""

from collections.abc import Collection
from functools import partial

import sqlalchemy as sa

from tensorkiln.documents import Part
from tensorkiln.errors import Conflict
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.edit import editing
from tensorkiln.store.routing import select_routing
from tensorkiln.store.schema import models, retired, versions
from tensorkiln.store.versions import Draft, Version, content_of, is_version


class Mirror:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._editing = partial(editing, database, blobs)

    def names(self) -> list[str]:
        """Those that a folder has had a hand in."""
        touched = (models.c.owner == "folder") | models.c.notes.is_not(None)
        with self._database.read() as connection:
            return list(connection.scalars(sa.select(models.c.name).where(touched)))

    def adopt(self, name: str) -> None:
        """Take a name from format 1, unless an upload has taken it."""
        with self._editing(name) as model:
            if model.routing.owner is None:
                model.update(owner="folder")

    def check_number(self, name: str, number: int, parts: list[Part]) -> None:
        with self._database.read() as connection:
            _check_number(connection, name, number, parts)

    def put(
        self, name: str, number: int | None, draft: Draft, files: list[Staged], over: Version | None
    ) -> bool:
        """Import a version, if `over` is still what stands in its place. Say whether it was.

        With no number, that place is the newest version's. One that never answered is replaced.
        """
        with self._editing(name) as model:
            model.routing.check_open_to_folder()
            present = model.version(number)
            if _identity(present) != _identity(over):
                return False
            if present and present.state != "ready":
                number = present.number
                model.remove([number])
            elif number is None:
                number = model.routing.next_number
                # The folder no longer holds the others, so they may be deleted.
                model.update_versions(stamp=None)
            _check_number(model.connection, name, number, draft.parts)
            model.keep(files)
            model.insert(number, draft)
            model.update(owner="folder")
        return True

    def amend(self, version: Version, draft: Draft) -> None:
        """Change what needs no compile."""
        this = (versions.c.number == version.number) & (versions.c.recipe == version.recipe)
        values = draft.model_dump(mode="json", include={"stamp", "facade"})
        with self._editing(version.name) as model:
            model.update_versions(this, **values)

    def remove(self, name: str, numbers: Collection[int]) -> None:
        """Versions that an alias targets stay, unless all go."""
        with self._editing(name) as model:
            routing = model.routing
            going = routing.states.keys() & numbers if routing.owner == "folder" else set()
            if going != routing.states.keys():
                going = {number for number in going if not routing.alias_of(number)}
            model.remove(going)

    def note(self, name: str, notes: list[str]) -> None:
        with self._editing(name) as model:
            model.update(notes=notes or None)


def _check_number(connection: sa.Connection, name: str, number: int, parts: list[Part]) -> None:
    past = connection.execute(retired.select().where(is_version(name, number, retired))).first()
    if past and past.content != content_of(parts):
        raise Conflict(
            "its number was used before for other bytes, so it is not served; "
            f"move it to {select_routing(connection, name).next_number} or higher"
        )


def _identity(version: Version | None) -> tuple[int, str, bool] | None:
    return (version.number, version.created_at, version.state == "ready") if version else None
