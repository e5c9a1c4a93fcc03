"""What the endpoints of a process share: the cores, the limits and the counters."""

from tensorkiln.serving import counters
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.converter import Helpers
from tensorkiln.serving.endpoint import Commons, Endpoint
from tensorkiln.serving.limits import Deadlines, Room
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.settings import Settings
from tensorkiln.store.versions import Version

_PHASES = {
    "success": counters.SUCCESS_TIME,
    "queue": counters.QUEUE_TIME,
    "compute_input": counters.DECODE_TIME,
    "compute_infer": counters.RUN_TIME,
    "compute_output": counters.ENCODE_TIME,
}


class Traffic:
    def __init__(self, settings: Settings, cores: int, boards: counters.Boards) -> None:
        self.room = Room(settings.max_queue_bytes)
        self.counters = counters.Counters(boards)
        self._commons = Commons(settings, Scheduler(cores), self.room, Deadlines(), Helpers(cores))

    def endpoint(self, version: Version, batcher: Batcher) -> Endpoint:
        tally = self.counters.tally((version.name, version.number))
        return Endpoint(version, batcher, self._commons, tally)

    def forget(self, name: str, number: int | None = None) -> None:
        """Drop the counters of a deleted version, or of a deleted model."""
        self.counters.forget(name, number)

    def statistics(self, name: str | None = None, number: int | None = None) -> list[object]:
        """Triton's `model_stats`: of all versions, of one model's, or of one."""
        return [
            model_stats(*key, cells)
            for key, cells in self.counters.totals().items()
            if name in (None, key[0]) and number in (None, key[1])
        ]


def model_stats(name: str, number: int, cells: list[float]) -> dict[str, object]:
    def spent(count: float, seconds: float) -> dict[str, int]:
        return {"count": int(count), "ns": int(seconds * 1e9)}

    successes, *failures = cells[: len(counters.OUTCOMES)]
    return {
        "name": name,
        "version": str(number),
        "last_inference": int(cells[counters.LAST_ANSWER] * 1000),
        "inference_count": int(cells[counters.ROWS]),
        "execution_count": int(sum(cells[counters.BATCHES])),
        "inference_stats": {
            **{phase: spent(successes, cells[cell]) for phase, cell in _PHASES.items()},
            "fail": spent(sum(failures), cells[counters.FAILURE_TIME]),
            # There is no cache of answers, but perf_analyzer wants these two.
            "cache_hit": spent(0, 0),
            "cache_miss": spent(0, 0),
        },
        "batch_stats": [],
    }
