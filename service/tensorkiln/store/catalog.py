"""Models, their versions and their aliases."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from tensorkiln.documents import Problem, State, recipe_of
from tensorkiln.errors import Conflict
from tensorkiln.store import rows, uses
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.mirror import Mirror
from tensorkiln.store.outcomes import sharing
from tensorkiln.store.routing import (
    Reference,
    Routing,
    Weights,
    not_found,
    select_routing,
    select_routings,
)
from tensorkiln.store.rows import Draft
from tensorkiln.store.schema import aliases, models, versions
from tensorkiln.store.versions import Version, is_version, select_versions


@dataclass(frozen=True)
class IndexEntry:
    name: str
    number: int
    state: State
    unloaded: bool
    error: Problem | None

    @property
    def ready(self) -> bool:
        return self.state == "ready" and not self.unloaded

    @property
    def reason(self) -> str:
        """Why it is not ready; empty if it is."""
        if self.error:
            return self.error.error
        return "unloaded" if self.unloaded else "" if self.ready else self.state


class Catalog:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs
        self.mirror = Mirror(database, blobs)

    def add(
        self, name: str, draft: Draft, files: list[Staged], least: int = 1
    ) -> tuple[Version, bool]:
        """Store an upload under a number from `least` up. Say too whether its version is new."""
        wanted = (recipe_of(draft.parts, draft.options), draft.options, draft.facade)
        with self._database.change(models.c.name == name) as connection:
            check_not_folders(select_routing(connection, name))
            self._blobs.keep(connection, files)
            rows.update_model(connection, name, owner="api", unloaded=False)
            for newest in select_versions(connection, "", versions.c.name == name, limit=1):
                usable = newest.state != "failed" and newest.number >= least
                if usable and (newest.recipe, newest.options, newest.facade) == wanted:
                    return newest, False
            number = max(least, rows.next_number(connection, name))
            rows.insert_version(connection, name, number, draft)
            return select_versions(connection, "", is_version(name, number))[0], True

    def version(self, name: str, reference: Reference, target: str) -> Version:
        """With no reference, the newest in any state."""
        with self._database.read() as connection:
            if isinstance(reference, str):
                reference = select_routing(connection, name).leader(reference)
            this = versions.c.name == name if reference is None else is_version(name, reference)
            for found in select_versions(connection, target, this, limit=1):
                return found
            raise not_found(name, reference, select_routing(connection, name).notes)

    def routing(self, name: str) -> Routing:
        with self._database.read() as connection:
            return select_routing(connection, name)

    def history(self, name: str, target: str) -> list[Version]:
        """Every version of a model, oldest first."""
        with self._database.read() as connection:
            return select_versions(connection, target, versions.c.name == name)[::-1]

    def page(self, after: str, limit: int, target: str) -> list[tuple[Routing, list[Version]]]:
        """Models in the order of their names, each with its versions, oldest first.

        One from a folder may have none, but only notes that say why.
        """
        name, own = versions.c.name, models.c.name
        exists = sa.exists().where(name == own) | models.c.notes.is_not(None)
        query = sa.select(own).where(own > after, exists).order_by(own).limit(limit)
        with self._database.read() as connection:
            histories: dict[str, list[Version]] = {each: [] for each in connection.scalars(query)}
            for version in reversed(select_versions(connection, target, name.in_(histories))):
                histories[version.name].append(version)
            routings = select_routings(connection, histories)
        return [(routings[each], history) for each, history in histories.items()]

    def index(self) -> list[IndexEntry]:
        """Every version of every model, without the documents that make a status large."""
        own = versions.c
        query = sa.select(own.name, own.number, own.state, models.c.unloaded, own.error).join(
            models
        )
        with self._database.read() as connection:
            return [
                IndexEntry(name, number, state, unloaded, error and Problem(**error))
                for name, number, state, unloaded, error in connection.execute(
                    query.order_by(own.name, own.number)
                )
            ]

    def unserved(self) -> dict[str, list[str]]:
        """The notes of each model of which a folder has given no version."""
        bare = ~sa.exists().where(versions.c.name == models.c.name) & models.c.notes.is_not(None)
        with self._database.read() as connection:
            return {row.name: row.notes for row in connection.execute(models.select().where(bare))}

    def changed_since(self, revision: int) -> dict[str, int]:
        """The revision of each model that has changed."""
        query = sa.select(models.c.name, models.c.revision).where(models.c.revision > revision)
        with self._database.read() as connection:
            return {row.name: row.revision for row in connection.execute(query)}

    def set_alias(self, name: str, alias: str, weights: Weights) -> Weights | None:
        """Return the weights that it had, which undo the change."""
        with self._database.change(models.c.name == name) as connection:
            routing = select_routing(connection, name)
            check_ready(routing, weights)
            connection.execute(aliases.delete().filter_by(name=name, alias=alias))
            targets = [{"number": number, "weight": weight} for number, weight in weights.items()]
            connection.execute(aliases.insert().values(name=name, alias=alias), targets)
        return routing.aliases.get(alias)

    def delete_alias(self, name: str, alias: str) -> Weights:
        with self._database.change(models.c.name == name) as connection:
            weights = select_routing(connection, name).alias(alias)
            connection.execute(aliases.delete().filter_by(name=name, alias=alias))
        return weights

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        with self._database.change(models.c.name == name) as connection:
            select_routing(connection, name).check_exists()
            rows.update_model(connection, name, unloaded=unloaded)

    def delete(self, name: str, reference: Reference, *, in_folder: bool = True) -> list[int]:
        """With no reference, every version and alias. Return the numbers that went.

        `in_folder` is False where the folder that a model came from no longer holds it.
        """
        with self._database.change(models.c.name == name) as connection:
            routing = select_routing(connection, name)
            if reference is None and routing.notes and not (routing.states or in_folder):
                rows.update_model(connection, name, notes=None)
                return []
            numbers = list(routing.states) if reference is None else [routing.leader(reference)]
            routing.check_exists()
            stamped = versions.c.stamp.is_not(None) & versions.c.number.in_(numbers)
            held = sa.select(versions.c.number).filter_by(name=name).where(stamped)
            if in_folder and connection.execute(held).first():
                check_not_folders(routing)
            if reference is None:
                connection.execute(aliases.delete().filter_by(name=name))
            elif alias := routing.alias_of(numbers[0]):
                raise Conflict(
                    f"the alias {alias!r} targets version {numbers[0]} of {name!r}; "
                    "change or delete the alias first"
                )
            blobs = [rows.remove_version(connection, name, number) for number in numbers]
        uses.free(self._database, self._blobs, set().union(*blobs))
        return numbers

    def announce(self, recipe: str) -> None:
        """Have every process look again at what should run the versions of this recipe."""
        with self._database.change(sharing(recipe)):
            pass


def check_not_folders(routing: Routing) -> None:
    if routing.owner == "folder":
        raise Conflict(
            f"model {routing.name!r} comes from the folder of --models; "
            "change it there, or use another name"
        )


def check_ready(routing: Routing, numbers: Collection[int]) -> None:
    for number in numbers:
        if number not in routing.states:
            raise not_found(routing.name, number)
        if routing.states[number] != "ready":
            raise Conflict(
                f"version {number} of {routing.name!r} is {routing.states[number]}, "
                "and an alias targets ready versions only"
            )
