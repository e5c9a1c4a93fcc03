"""What a request names, and the warm endpoints that it may come to."""

import random
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeAlias

from tensorkiln.errors import InvalidRequest, listing
from tensorkiln.facade import Facade
from tensorkiln.serving.endpoint import Endpoint
from tensorkiln.store.routing import Reference, Routing, Weights, reference_of

Route: TypeAlias = tuple[str, Reference]
"""A model's name, and a version's number, an alias, or None for the default."""


def route_of(name: str, version: str | None) -> Route:
    return name, None if version is None else reference_of(name, version)


class Split:
    """Endpoints that share a route's requests by weight."""

    def __init__(self, weights: dict[Endpoint, float]) -> None:
        self._endpoints = list(weights)
        self._bounds = list(accumulate(weights.values()))

    def draw(self) -> Endpoint:
        return random.choices(self._endpoints, cum_weights=self._bounds)[0]


@dataclass(frozen=True)
class Signatures:
    """Those of one version. It does not hold the version's own endpoint, which holds it."""

    served: str
    others: dict[str, Endpoint]
    refused: dict[str, str]
    """Why a signature cannot be served."""

    def other(self, name: str) -> Endpoint:
        if name in self.refused:
            raise InvalidRequest(f"the signature {name!r} cannot be served: {self.refused[name]}")
        if name not in self.others:
            known = listing([self.served, *self.others])
            raise InvalidRequest(f"there is no signature {name[:200]!r}; there are {known}")
        return self.others[name]


@dataclass
class WarmModel:
    """All that one process holds of a model."""

    routing: Routing
    targets: dict[Reference, Weights] = field(default_factory=dict)
    """Where each reference that has been asked for leads. Only these are kept warm."""
    endpoints: dict[int, Endpoint] = field(default_factory=dict)
    facades: dict[int, Facade | None] = field(default_factory=dict)

    def choice(self, reference: Reference) -> Endpoint | Split:
        weights = {self.endpoints[n]: weight for n, weight in self.targets[reference].items()}
        return Split(weights) if len(weights) > 1 else next(iter(weights))
