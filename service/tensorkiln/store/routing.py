"""Which versions answer for a name: its aliases, its default, and whether it is loaded at all."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TypeAlias

import sqlalchemy as sa

from tensorkiln.documents import State
from tensorkiln.errors import Conflict, InvalidRequest, NotFound, NotReady, listing
from tensorkiln.store.schema import aliases, models, versions

Reference: TypeAlias = int | str | None
"""A version's number, an alias, or None for the default."""
Weights: TypeAlias = dict[int, float]
"""By version number."""

DEFAULT_ALIAS = "default"
_NUMBER = re.compile(r"[1-9][0-9]{0,17}")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,127}")


def number_of(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text) else None


def reference_of(name: str, text: str) -> int | str:
    if _ALIAS.fullmatch(text):
        return text
    if number := number_of(text):
        return number
    raise NotFound(
        f"there is no version {text[:40]!r} of {name!r}; versions are 1, 2, ..., "
        "and an alias starts with a letter"
    )


def check_alias(alias: str) -> str:
    if not _ALIAS.fullmatch(alias):
        raise InvalidRequest(
            f"{alias[:140]!r} is not an alias: use 1 to 128 letters, digits, '.', '_' or '-', "
            "starting with a letter"
        )
    return alias


def not_found(name: str, number: int | None = None, notes: Collection[str] = ()) -> NotFound:
    what = f"model {name!r}" if number is None else f"version {number} of model {name!r}"
    return NotFound(
        f"there is no {what}; {'; '.join(notes) or 'GET /v2/models lists what there is'}"
    )


@dataclass(frozen=True)
class Routing:
    """One model at one revision. With it in hand, routing a request needs no database."""

    name: str
    revision: int = 0
    last_number: int = 0
    owner: str | None = None
    unloaded: bool = False
    notes: list[str] = field(default_factory=list)
    states: dict[int, State] = field(default_factory=dict)
    promoted: list[int] = field(default_factory=list)
    aliases: dict[str, Weights] = field(default_factory=dict)

    @property
    def ready(self) -> list[int]:
        return sorted(number for number, state in self.states.items() if state == "ready")

    @property
    def next_number(self) -> int:
        return self.last_number + 1

    def targets(self, reference: Reference) -> Weights:
        """The versions that share the requests. Only an alias's are sure to be ready."""
        if isinstance(reference, int):
            if reference not in self.states:
                raise not_found(self.name, reference, self.notes)
            return {reference: 1}
        if reference is not None or DEFAULT_ALIAS in self.aliases:
            weights = self.alias(reference or DEFAULT_ALIAS)
            return {number: weight for number, weight in weights.items() if weight}
        self.check_exists()
        if not self.promoted:
            raise NotFound(
                f"model {self.name!r} has no promoted version; ask for one by number, as in "
                f"/v2/models/{self.name}/versions/{max(self.states)}"
            )
        return {max(self.promoted, key=lambda each: (self.states[each] == "ready", each)): 1}

    def leader(self, reference: Reference) -> int:
        """The one version that describes an alias: the heaviest, and of equals the newest."""
        weights = self.targets(reference)
        return max(weights, key=lambda number: (weights[number], number))

    def alias(self, alias: str) -> Weights:
        self.check_exists()
        if alias not in self.aliases:
            raise NotFound(
                f"model {self.name!r} has no alias {alias[:140]!r}; it has {listing(self.aliases)}"
            )
        return self.aliases[alias]

    def check_exists(self) -> None:
        if not self.states:
            raise not_found(self.name, notes=self.notes)

    def check_loaded(self) -> None:
        if self.unloaded:
            raise NotReady(
                f"model {self.name!r} is unloaded; POST /v2/repository/models/{self.name}/load"
            )

    def check_can_target(self, numbers: Collection[int]) -> None:
        for number in numbers:
            if number not in self.states:
                raise not_found(self.name, number)
            if self.states[number] != "ready":
                raise Conflict(
                    f"version {number} of {self.name!r} is {self.states[number]}, "
                    "and an alias targets ready versions only"
                )

    def check_open_to_api(self) -> None:
        if self.owner == "folder":
            raise Conflict(
                f"model {self.name!r} comes from the folder of --models; "
                "change it there, or use another name"
            )

    def check_open_to_folder(self) -> None:
        if self.states and self.owner != "folder":
            raise Conflict(
                f"the name {self.name!r} belongs to uploads, so the folder's model is not served; "
                f"rename that, or DELETE /v2/models/{self.name} to let it in"
            )

    def alias_of(self, number: int) -> str | None:
        return next((alias for alias, weights in self.aliases.items() if number in weights), None)


def select_routings(connection: sa.Connection, names: Collection[str]) -> dict[str, Routing]:
    """A name that was never used has a routing too, with no versions."""
    promote = versions.c.options["promote"].as_boolean().label("promote")
    of_version = (aliases.c.name == versions.c.name) & (aliases.c.number == versions.c.number)
    # One statement, so that all of it is of one moment.
    query = (
        sa.select(
            models, versions.c.number, versions.c.state, promote, aliases.c.alias, aliases.c.weight
        )
        .select_from(models)
        .outerjoin(versions, versions.c.name == models.c.name)
        .outerjoin(aliases, of_version)
        .where(models.c.name.in_(names))
        .order_by(versions.c.number)
    )
    found: dict[str, Routing] = {}
    for row in connection.execute(query):
        if row.name not in found:
            found[row.name] = Routing(
                row.name, row.revision, row.last_number, row.owner, row.unloaded, row.notes or []
            )
        routing = found[row.name]
        if row.number is not None and row.number not in routing.states:
            routing.states[row.number] = row.state
            if row.promote:
                routing.promoted.append(row.number)
        if row.alias is not None:
            routing.aliases.setdefault(row.alias, {})[row.number] = row.weight
    return {name: found.get(name) or Routing(name) for name in names}


def select_routing(connection: sa.Connection, name: str) -> Routing:
    return select_routings(connection, [name])[name]
