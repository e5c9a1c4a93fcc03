"""The counters as Triton's statistics extension gives them."""

from collections.abc import Collection

from tensorkiln.serving import counters

_PHASES = {
    "success": counters.SUCCESS_TIME,
    "queue": counters.QUEUE_TIME,
    "compute_input": counters.DECODE_TIME,
    "compute_infer": counters.RUN_TIME,
    "compute_output": counters.ENCODE_TIME,
}


def model_stats(
    source: counters.Counters, name: str | None = None, numbers: Collection[int] = ()
) -> list[dict[str, object]]:
    """Of all versions, of one model's, or of some of those."""
    return [
        _of_version(model, number, cells)
        for (model, number), cells in source.totals().items()
        if name in (None, model) and (not numbers or number in numbers)
    ]


def _of_version(name: str, number: int, cells: list[float]) -> dict[str, object]:
    successes, *failures = cells[: len(counters.OUTCOMES)]
    return {
        "name": name,
        "version": str(number),
        "last_inference": int(cells[counters.LAST_ANSWER] * 1000),
        "inference_count": int(cells[counters.ROWS]),
        "execution_count": int(sum(cells[counters.BATCHES])),
        "inference_stats": {
            **{phase: _spent(successes, cells[cell]) for phase, cell in _PHASES.items()},
            "fail": _spent(sum(failures), cells[counters.FAILURE_TIME]),
            # There is no cache of answers, but perf_analyzer wants these two.
            "cache_hit": _spent(0, 0),
            "cache_miss": _spent(0, 0),
        },
        "batch_stats": [],
    }


def _spent(count: float, seconds: float) -> dict[str, int]:
    return {"count": int(count), "ns": int(seconds * 1e9)}
