"""Models, their versions and their aliases."""

from dataclasses import dataclass
from functools import partial

import sqlalchemy as sa

from tensorkiln.documents import Problem, State
from tensorkiln.errors import Conflict
from tensorkiln.store.blobs import Blobs, Staged
from tensorkiln.store.database import Database
from tensorkiln.store.edit import editing
from tensorkiln.store.outcomes import sharing
from tensorkiln.store.routing import (
    Reference,
    Routing,
    Weights,
    not_found,
    select_routing,
    select_routings,
)
from tensorkiln.store.schema import models, versions
from tensorkiln.store.versions import Draft, Version, select_histories, select_version

_HAS_VERSIONS = sa.exists().where(versions.c.name == models.c.name)
_HAS_NOTES = models.c.notes.is_not(None)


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
    """Each version that is read comes with its engine for `target`, if that is given."""

    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._editing = partial(editing, database, blobs)

    def add(
        self, name: str, draft: Draft, files: list[Staged], least: int = 1
    ) -> tuple[Version, bool]:
        """Store an upload under a number from `least` up. Say too whether its version is new."""
        with self._editing(name) as model:
            model.routing.check_open_to_api()
            model.update(owner="api", unloaded=False)
            # Even of a repeated upload, which so mends files that were damaged.
            model.keep(files)
            newest = model.version(None)
            if newest and newest.number >= least and _repeats(draft, newest):
                return newest, False
            model.insert(max(least, model.routing.next_number), draft)
            added = model.version(None)
        assert added
        return added, True

    def version(self, name: str, reference: Reference, target: str | None = None) -> Version:
        """With no reference, the newest in any state."""
        with self._database.read() as connection:
            if isinstance(reference, str):
                reference = select_routing(connection, name).leader(reference)
            if found := select_version(connection, name, reference, target):
                return found
            raise not_found(name, reference, select_routing(connection, name).notes)

    def routing(self, name: str) -> Routing:
        with self._database.read() as connection:
            return select_routing(connection, name)

    def history(self, name: str, target: str | None = None) -> list[Version]:
        """Every version of a model, oldest first."""
        with self._database.read() as connection:
            return select_histories(connection, [name], target)[name]

    def page(
        self, after: str, limit: int, target: str | None = None
    ) -> list[tuple[Routing, list[Version]]]:
        """Models in the order of their names, each with its versions, oldest first.

        One from a folder may have none, but only notes that say why.
        """
        name = models.c.name
        query = sa.select(name).where(name > after, _HAS_VERSIONS | _HAS_NOTES)
        with self._database.read() as connection:
            names = connection.scalars(query.order_by(name).limit(limit)).all()
            histories = select_histories(connection, names, target)
            routings = select_routings(connection, names)
        return [(routings[each], histories[each]) for each in names]

    def index(self) -> list[IndexEntry]:
        """Every version of every model, without the documents that make a status large."""
        own = versions.c
        query = sa.select(own.name, own.number, own.state, models.c.unloaded, own.error)
        query = query.join(models).order_by(own.name, own.number)
        with self._database.read() as connection:
            return [
                IndexEntry(name, number, state, unloaded, error and Problem(**error))
                for name, number, state, unloaded, error in connection.execute(query)
            ]

    def unserved(self) -> dict[str, list[str]]:
        """The notes of each model of which a folder has given no version."""
        query = models.select().where(~_HAS_VERSIONS, _HAS_NOTES)
        with self._database.read() as connection:
            return {row.name: row.notes for row in connection.execute(query)}

    def changed_since(self, revision: int) -> dict[str, int]:
        """The revision of each model that has changed."""
        query = sa.select(models.c.name, models.c.revision).where(models.c.revision > revision)
        with self._database.read() as connection:
            return {row.name: row.revision for row in connection.execute(query)}

    def set_alias(self, name: str, alias: str, weights: Weights) -> Weights | None:
        """Return the weights that it had, which undo the change."""
        with self._editing(name) as model:
            model.routing.check_can_target(weights)
            model.set_alias(alias, weights)
        return model.routing.aliases.get(alias)

    def delete_alias(self, name: str, alias: str) -> Weights:
        with self._editing(name) as model:
            weights = model.routing.alias(alias)
            model.set_alias(alias, {})
        return weights

    def set_unloaded(self, name: str, unloaded: bool) -> None:
        with self._editing(name) as model:
            model.routing.check_exists()
            model.update(unloaded=unloaded)

    def delete(self, name: str, reference: Reference, *, in_folder: bool = True) -> list[int]:
        """With no reference, every version and alias. Return the numbers that went.

        `in_folder` is False where the folder that a model came from no longer holds it.
        """
        with self._editing(name) as model:
            routing = model.routing
            if reference is None and routing.notes and not (routing.states or in_folder):
                model.update(notes=None)
                return []
            numbers = list(routing.states) if reference is None else [routing.leader(reference)]
            routing.check_exists()
            if in_folder and not model.stamped().isdisjoint(numbers):
                routing.check_open_to_api()
            if reference is not None and (alias := routing.alias_of(numbers[0])):
                raise Conflict(
                    f"the alias {alias!r} targets version {numbers[0]} of {name!r}; "
                    "change or delete the alias first"
                )
            model.remove(numbers)
        return numbers

    def announce(self, recipe: str) -> None:
        """Have every process look again at what should run the versions of this recipe."""
        with self._database.change(sharing(recipe)):
            pass


def _repeats(draft: Draft, version: Version) -> bool:
    wanted = (draft.recipe, draft.options, draft.facade)
    return version.state != "failed" and (version.recipe, version.options, version.facade) == wanted
