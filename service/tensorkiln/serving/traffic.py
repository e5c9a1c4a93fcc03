"""What the endpoints of a process share: the cores, the limits and the counters."""

from weakref import WeakValueDictionary

from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.endpoint import Endpoint, Tally
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.settings import Settings
from tensorkiln.store.catalog import Version


class Traffic:
    def __init__(self, settings: Settings, cores: int) -> None:
        self._settings = settings
        self._scheduler = Scheduler(cores)
        self._tallies: WeakValueDictionary[tuple[str, int], Tally] = WeakValueDictionary()

    def endpoint(self, version: Version, batcher: Batcher) -> Endpoint:
        tally = self._tallies.setdefault((version.name, version.number), Tally())
        return Endpoint(version, batcher, self._scheduler, tally, self._settings)

    def forget(self, name: str, number: int | None = None) -> None:
        """Drop the counters of a deleted version, or of a deleted model."""
        for key in [key for key in self._tallies if key[0] == name and number in (None, key[1])]:
            del self._tallies[key]

    def statistics(self, name: str | None = None, number: int | None = None) -> list[object]:
        """Triton's `model_stats`: of all versions, of one model's, or of one."""
        return [
            {"name": key[0], "version": str(key[1]), "inference_stats": tally.document()}
            for key, tally in sorted(self._tallies.items())
            if name in (None, key[0]) and number in (None, key[1])
        ]
