"""Pits other designs against the first engine that was proven, and keeps the quickest."""

from typing import NamedTuple

from tensorkiln.compiler.tuning.contest import Contest
from tensorkiln.compiler.tuning.cpu import challenge_on_cpu
from tensorkiln.compiler.tuning.gpu import challenge_on_gpu
from tensorkiln.compiler.workshop import Proven, Workshop

_CHALLENGES = {"cpu": challenge_on_cpu, "cuda": challenge_on_gpu}


class Tuned(NamedTuple):
    best: Proven
    provisional: bool = False
    most_values: int | None = None


def tune(workshop: Workshop, first: Proven, *, batching: bool) -> Tuned:
    if "tune" in workshop.task.crashed:
        return Tuned(first)
    with workshop.journal.stage("tune"):
        contest = Contest(workshop, first, batching=batching)
        if workshop.task.options.optimize == "all":
            _CHALLENGES[first.design.device](contest)
    return Tuned(contest.best, contest.provisional, contest.most_values)
