"""One write to one model, and the steps that it can take. The caller judges whether it may."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import sqlalchemy as sa

from tensorkiln.documents import Part
from tensorkiln.store import uses
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.routing import Weights, select_routing
from tensorkiln.store.schema import aliases, jobs, models, retired, signatures, versions
from tensorkiln.store.versions import Draft, Version, content_of, is_version, select_version


class Edit:
    def __init__(self, connection: sa.Connection, blobs: Blobs, name: str) -> None:
        self.connection, self._blobs, self._name = connection, blobs, name
        self.routing = select_routing(connection, name)
        """The model as it was when the edit began."""
        self.released: set[str] = set()
        """The blobs of the versions that were removed."""

    def version(self, number: int | None) -> Version | None:
        """With no number, the newest."""
        return select_version(self.connection, self._name, number)

    def stamped(self) -> set[int]:
        """The numbers of the versions whose files a folder held when it was last followed."""
        query = sa.select(versions.c.number).filter_by(name=self._name)
        return set(self.connection.scalars(query.where(versions.c.stamp.is_not(None))))

    def update(self, **values: object) -> None:
        """The first update makes the model's row."""
        change = models.update().filter_by(name=self._name).values(values)
        if not self.connection.execute(change).rowcount:
            blank = {"name": self._name, "last_number": 0, "revision": 0}
            self.connection.execute(models.insert().values(blank | values))

    def update_versions(self, *where: sa.ColumnElement[bool], **values: object) -> None:
        change = versions.update().filter_by(name=self._name).where(*where)
        self.connection.execute(change.values(values))

    def set_alias(self, alias: str, weights: Weights) -> None:
        """With no weights, it is deleted."""
        key = {"name": self._name, "alias": alias}
        self.connection.execute(aliases.delete().filter_by(**key))
        if targets := [{"number": number, "weight": weight} for number, weight in weights.items()]:
            self.connection.execute(aliases.insert().values(key), targets)

    def keep(self, files: list[Staged]) -> None:
        self._blobs.keep(self.connection, files)

    def insert(self, number: int, draft: Draft) -> None:
        """With its compile job, so that neither can exist without the other."""
        key = {"name": self._name, "number": number}
        self.update(last_number=max(number, self.routing.last_number))
        self.connection.execute(retired.delete().filter_by(**key))
        self.connection.execute(
            versions.insert().values(
                **key,
                **draft.model_dump(mode="json"),
                state="queued",
                created_at=datetime.now(UTC).isoformat(),
                recipe=draft.recipe,
                cached=False,
            )
        )
        self.connection.execute(jobs.insert().values(**key, lease_ends=0, attempts=0))
        uses.record(self.connection, draft.recipe, (part.sha256 for part in draft.parts))

    def remove(self, numbers: Collection[int]) -> None:
        """With the last version go the aliases, and the claim of the API or a folder."""
        if numbers and set(numbers) == self.routing.states.keys():
            self.connection.execute(aliases.delete().filter_by(name=self._name))
            self.update(owner=None, unloaded=False, notes=None)
        recipes = [recipe for number in numbers for recipe in self._remove(number)]
        self.released |= uses.release(self.connection, recipes)

    def _remove(self, number: int) -> list[str]:
        """Return the recipes of its signatures."""
        extras = sa.select(signatures.c.recipe).where(is_version(self._name, number, signatures))
        recipes = self.connection.scalars(extras).all()
        removal = versions.delete().where(is_version(self._name, number))
        row = self.connection.execute(removal.returning(versions)).one()
        if row.state == "ready":
            content = content_of([Part(**part) for part in row.parts])
            record = retired.insert().values(name=self._name, number=number, content=content)
            self.connection.execute(record)
        return [row.recipe, *recipes]


@contextmanager
def editing(database: Database, blobs: Blobs, name: str) -> Iterator[Edit]:
    with database.change(models.c.name == name) as connection:
        yield (edit := Edit(connection, blobs, name))
    uses.free(database, blobs, edit.released)
