"""Finds how many layers can be int8 within the tolerance. The sensitive ones stay in float."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace

from tensorkiln.compiler.designs import OPENVINO, Design, simplified
from tensorkiln.compiler.trials.cases import Case
from tensorkiln.compiler.trials.judge import judge
from tensorkiln.compiler.tuning.contest import Contest
from tensorkiln.compiler.tuning.int8.quantizer import Quantizer
from tensorkiln.compiler.tuning.int8.ranking import Ranking, rank
from tensorkiln.compiler.workshop import Built
from tensorkiln.runtimes.ort import explain

_MOST_CALIBRATION_CASES, _MOST_SEARCH_CASES = 48, 32
_RANKING_SECONDS = 8
_STEPS = 5
# The search aims this far below the tolerance, since the worst of other inputs may be worse.
_HEADROOM = 0.93
_TRIES = 3
_NEARLY_ALL = 0.9


def challenge_with_int8(contest: Contest, bases: Sequence[tuple[Design, float]]) -> None:
    """Each base runs the layers that stay in float, and comes with its own error."""
    workshop, plainest = contest.workshop, bases[-1][0]
    entry = replace(plainest, name=f"{plainest.name}, int8", lowered_to="int8")
    samples = workshop.trials.real
    calibration, held_out = samples[::3][:_MOST_CALIBRATION_CASES], samples[1::3]
    # Ranges fit their own samples too well, so the search sees others.
    steering = samples[2::3][:_MOST_SEARCH_CASES] or calibration
    if not held_out:
        workshop.enter(entry, "it takes two samples at least: one to calibrate and one to judge")
        return
    if not contest.admit(entry):
        return
    try:
        runs, strict = [case.inputs for case in calibration], plainest.runtime != OPENVINO
        source = simplified(plainest.source())
        quantizer = Quantizer(source, runs, workshop.task.cores, strict=strict)
        ranking = rank(
            quantizer, [case.inputs for case in steering], _RANKING_SECONDS * workshop.task.cores
        )
        for base, error in bases:
            search = _Search(contest, quantizer, ranking, base, error)
            # A plainer base is quicker only if it makes room for more layers, or few are left.
            if 0 < search.run(steering, held_out) < _NEARLY_ALL and error < search.tolerance / 2:
                break
    # However quantizing fails, the engine in hand is sound.
    except Exception as error:
        workshop.enter(entry, explain(error))


class _Search:
    def __init__(
        self, contest: Contest, quantizer: Quantizer, ranking: Ranking, base: Design, error: float
    ) -> None:
        self._contest, self._quantizer, self._ranking = contest, quantizer, ranking
        self._base, self._base_error = base, error
        self.tolerance = contest.workshop.task.options.tolerance or 0
        self._scale = 1.5
        """How the error that is measured compares with the ranking's estimate."""

    def run(self, steering: Sequence[Case], held_out: Sequence[Case]) -> float:
        """Return the share of layers in the mix that was proven, if any was."""
        workshop, most = self._contest.workshop, len(self._ranking.layers)
        aim = _HEADROOM * self.tolerance
        for _ in range(_TRIES):
            if not most or not self._contest.admit(self._design(most)):
                break
            built, count, error = self._most_within(aim, most, steering)
            if built is None:
                reason = "even the least sensitive layer takes it too near the tolerance or past it"
                workshop.enter(self._design(1), reason)
                break
            proven = workshop.prove(built, held_out)
            if proven and self._contest.race(proven):
                return count / len(self._ranking.layers)
            held_out_error = workshop.journal.report.candidates[-1].error
            missed_by = held_out_error / self.tolerance if held_out_error else 2
            aim, most = _HEADROOM * error / max(missed_by, 1), count - 1
        return 0

    def _most_within(
        self, aim: float, most: int, cases: Sequence[Case]
    ) -> tuple[Built | None, int, float]:
        """Narrows a bracket, guessing by the ranking's curve as the last measurement scales it."""
        best: Built | None = None
        low, high, best_error = 0, most, 0.0
        room = math.sqrt(max(aim**2 - self._base_error**2, 0))
        for step in range(2 * _STEPS):
            if low >= high or not room or (best and step >= _STEPS):
                break
            guess = bisect.bisect_right(self._ranking.noise, room / self._scale) - 1
            # Never the very ends of the bracket: a curve that is off would have it creep.
            edge = (high - low) // 4 if step else 0
            count = min(max(guess, low + 1 + edge), high - edge)
            if not best and step >= _STEPS:
                count = max(1, count // 2)
            built = self._contest.workshop.build(self._design(count))
            error = judge(built.engine, cases, self.tolerance).error
            if error is not None and error <= aim:
                low, best, best_error = count, built, error
            else:
                high = count - 1
            self._rescale(count, error, room)
        return best, low, best_error

    def _rescale(self, count: int, error: float | None, room: float) -> None:
        # An integer output that differs gives no measure, only a reason to go well back.
        own = 2 * room if error is None else math.sqrt(max(error**2 - self._base_error**2, 0))
        self._scale = max(own, room / 10) / max(self._ranking.noise[count], 1e-12)

    def _design(self, count: int) -> Design:
        layers = self._ranking.layers
        name = f"{self._base.name}, int8 in {count} of {len(layers)} layers"
        return replace(
            self._base,
            name=name,
            lowered_to="int8",
            source=lambda: self._quantizer.write(layers[:count]),
        )
