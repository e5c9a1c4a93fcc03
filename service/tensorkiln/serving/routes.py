"""What a request names, and the warm endpoints that it may come to."""

import math
import random
import time
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Self, TypeAlias

from tensorkiln.errors import Unavailable
from tensorkiln.serving.endpoint import Endpoint
from tensorkiln.store.routing import Reference, Routing, Weights, reference_of

_LONGEST_RETRY_SECONDS = 300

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


@dataclass
class WarmModel:
    """All that one process holds of a model."""

    routing: Routing
    targets: dict[Reference, Weights] = field(default_factory=dict)
    """Where each reference that has been asked for leads. Only these are kept warm."""
    endpoints: dict[int, Endpoint] = field(default_factory=dict)

    setbacks: int = 0
    """How many times in a row it could not be loaded as `routing` asks."""
    retry_at: float = math.inf

    @property
    def is_due(self) -> bool:
        return self.retry_at <= time.monotonic()

    def retry_later(self, error: Exception) -> None:
        """An outage is cheap to try again. A load that fails is not, and waits longer each time."""
        backoff = min(2 ** min(self.setbacks, 16) - 1, _LONGEST_RETRY_SECONDS)
        wait = 0 if isinstance(error, Unavailable) else backoff
        self.retry_at = min(self.retry_at, time.monotonic() + wait)

    def without_evicted(self) -> Self:
        """Less the references that lead to no loaded engine."""
        loaded = {n for n, endpoint in self.endpoints.items() if endpoint.batcher.engine.loaded}
        targets = {each: to for each, to in self.targets.items() if loaded & to.keys()}
        endpoints = {n: self.endpoints[n] for to in targets.values() for n in to}
        return replace(self, targets=targets, endpoints=endpoints)

    def choice(self, reference: Reference) -> Endpoint | Split:
        weights = {self.endpoints[n]: weight for n, weight in self.targets[reference].items()}
        return Split(weights) if len(weights) > 1 else next(iter(weights))
