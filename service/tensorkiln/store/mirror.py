"""The catalog's side of `--models`: the writes by which a name follows its folder.

Several processes may follow one folder. Each write checks again that it is needed, so that whoever
comes second changes nothing.
"""

from collections.abc import Collection

import sqlalchemy as sa

from tensorkiln.documents import Part
from tensorkiln.errors import Conflict
from tensorkiln.store import rows, uses
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.routing import Routing, select_routing
from tensorkiln.store.rows import Draft
from tensorkiln.store.schema import aliases, models, retired, versions
from tensorkiln.store.versions import Version, content_of, is_version, select_versions


class Mirror:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    def names(self) -> list[str]:
        """Those that a folder has had a hand in."""
        touched = (models.c.owner == "folder") | models.c.notes.is_not(None)
        with self._database.read() as connection:
            return list(connection.scalars(sa.select(models.c.name).where(touched)))

    def adopt(self, name: str) -> None:
        """Take a name from format 1, unless an upload has taken it."""
        with self._database.change(models.c.name == name) as connection:
            connection.execute(
                models.update().filter_by(name=name, owner=None).values(owner="folder")
            )

    def check_number(self, name: str, number: int, parts: list[Part]) -> None:
        with self._database.read() as connection:
            _check_number(connection, name, number, parts)

    def put(
        self, name: str, number: int | None, draft: Draft, files: list[Staged], over: Version | None
    ) -> bool:
        """Import a version, if `over` is still what stands in its place. Say whether it was.

        With no number, that place is the newest version's. One that never answered is replaced.
        """
        freed: set[str] = set()
        with self._database.change(models.c.name == name) as connection:
            check_not_uploaded(select_routing(connection, name))
            place = versions.c.name == name if number is None else is_version(name, number)
            present = next(iter(select_versions(connection, "", place, limit=1)), None)
            if _identity(present) != _identity(over):
                return False
            if present and present.state != "ready":
                freed = rows.remove_version(connection, name, number := present.number)
            elif number is None:
                # The folder no longer holds these, so they may be deleted.
                connection.execute(versions.update().filter_by(name=name).values(stamp=None))
                number = rows.next_number(connection, name)
            _check_number(connection, name, number, draft.parts)
            self._blobs.keep(connection, files)
            rows.insert_version(connection, name, number, draft)
            rows.update_model(connection, name, owner="folder")
        uses.free(self._database, self._blobs, freed)
        return True

    def amend(self, version: Version, draft: Draft) -> None:
        """Change what needs no compile."""
        this = is_version(version.name, version.number) & (versions.c.recipe == version.recipe)
        facade = draft.facade.model_dump(mode="json") if draft.facade else None
        with self._database.change(models.c.name == version.name) as connection:
            connection.execute(
                versions.update().where(this).values(stamp=draft.stamp, facade=facade)
            )

    def remove(self, name: str, numbers: Collection[int]) -> None:
        """Versions that an alias targets stay, unless all go."""
        with self._database.change(models.c.name == name) as connection:
            routing = select_routing(connection, name)
            going = routing.states.keys() & numbers if routing.owner == "folder" else set()
            if going == routing.states.keys():
                connection.execute(aliases.delete().filter_by(name=name))
            else:
                going = {number for number in going if not routing.alias_of(number)}
            freed = [rows.remove_version(connection, name, number) for number in going]
        uses.free(self._database, self._blobs, set().union(*freed))

    def note(self, name: str, notes: list[str]) -> None:
        with self._database.change(models.c.name == name) as connection:
            rows.update_model(connection, name, notes=notes or None)


def check_not_uploaded(routing: Routing) -> None:
    if routing.states and routing.owner != "folder":
        raise Conflict(
            f"the name {routing.name!r} belongs to uploads, so the folder's model is not served; "
            f"rename that, or DELETE /v2/models/{routing.name} to let it in"
        )


def _check_number(connection: sa.Connection, name: str, number: int, parts: list[Part]) -> None:
    past = connection.execute(retired.select().where(is_version(name, number, retired))).first()
    if past and past.content != content_of(parts):
        raise Conflict(
            "its number was used before for other bytes, so it is not served; "
            f"move it to {rows.next_number(connection, name)} or higher"
        )


def _identity(version: Version | None) -> tuple[int, str, bool] | None:
    return (version.number, version.created_at, version.state == "ready") if version else None
