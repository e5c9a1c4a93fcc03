"""Takes turns between contenders, so that a machine's drift falls on all of them alike."""

import sys
from collections.abc import Callable, Mapping
from statistics import median

Sample = dict[str, float]
Samples = dict[str, list[Sample]]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def alternate(contenders: Mapping[str, Callable[[], Sample]], rounds: int) -> Samples:
    samples: Samples = {name: [] for name in contenders}
    order = list(contenders)
    for number in range(1, rounds + 1):
        for name in order:
            samples[name].append(sample := contenders[name]())
            figures = ", ".join(f"{key} {value:.5g}" for key, value in sample.items())
            progress(f"  round {number}/{rounds}, {name}: {figures}")
        order.reverse()
    return samples


def medians(samples: list[Sample]) -> Sample:
    return {key: median(sample[key] for sample in samples) for key in samples[0]}
