"""What every route and every gRPC call of a process works with."""

import asyncio
from dataclasses import dataclass

from tensorkiln.api.access import Gate
from tensorkiln.api.observer import Observer
from tensorkiln.serving.engines.watchdog import Watchdog
from tensorkiln.serving.registry import Registry
from tensorkiln.serving.traffic import Traffic
from tensorkiln.settings import Settings
from tensorkiln.store import Store


@dataclass(frozen=True)
class Services:
    settings: Settings
    gate: Gate
    observer: Observer
    store: Store
    registry: Registry
    traffic: Traffic
    warmed: asyncio.Event
    """Set once every model of `--models` is warm or has failed."""
    watchdog: Watchdog

    def unready(self) -> str | None:
        """Why this process should be sent no traffic, if it should not."""
        if self.watchdog.retiring:
            return f"this process is restarting: {self.watchdog.retiring}"
        return None if self.warmed.is_set() else "the models of --models are still being compiled"
