"""What the reader of a format reports about one optimizer."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tensorkiln.tensors import Array, Shape


@dataclass(frozen=True)
class Setting:
    """A hyperparameter."""

    name: str
    kind: str
    value: object
    parameter: str | None = None


@dataclass(frozen=True)
class Slot:
    """A state tensor. Its values are read when they are recorded, so one is in memory at a time."""

    name: str
    kind: str
    parameter: str | None
    read: Callable[[], Array] | None
    # As declared, for when there are no values to tell.
    datatype: str | None = None
    shape: Shape | None = None


@dataclass
class Findings:
    optimizer: str | None = None
    """None if the file does not tell."""
    settings: list[Setting] = field(default_factory=list)
    state: list[Slot] = field(default_factory=list)
    accumulators: list[Slot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    served: set[str] = field(default_factory=set)
    """Tensors that the engine keeps, because a served output needs them."""

    @property
    def is_empty(self) -> bool:
        return not (self.optimizer or self.settings or self.state or self.accumulators)
