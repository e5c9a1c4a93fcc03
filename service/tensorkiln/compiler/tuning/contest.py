"""Holds the quickest proven engine so far, and decides whether another is quicker."""

import math
import time

from tensorkiln.compiler.designs import OPENVINO, Design
from tensorkiln.compiler.tuning.timing import Stopwatch, Timing
from tensorkiln.compiler.workshop import Proven, Workshop
from tensorkiln.runtimes.ort import explain

# The seconds in which new designs may be started.
_SECONDS = {"cpu": 6, "cuda": 20}
_TOLERANCE_SECONDS, _THOROUGH_SECONDS = 45, 240

# The gain that a challenger needs, since it is less simple and timings are noisy.
_MARGIN = 1.04
# At full precision OpenVINO must also pay for the memory that it takes.
_OPENVINO_MARGIN = 1.12
# Without graphs, cuDNN plans anew whenever the batch size changes, which a timing does not show.
_GRAPHS_MARGIN = 0.7
# Within this factor of its margin, a result could be noise.
_CLOSE = 1.15
_REMATCHES = 3


class Contest:
    def __init__(self, workshop: Workshop, first: Proven, *, batching: bool) -> None:
        task, device = workshop.task, first.design.device
        self.workshop = workshop
        self._on_gpu = device == "cuda"
        self._stopwatch = Stopwatch(workshop.trials, device, batching=batching)
        self.best, self.timing = first, self._stopwatch.time(first.engine)
        self._note(first, self.timing)
        self.provisional = False
        """A quicker engine may have been missed, for lack of time or of quiet."""
        seconds = _SECONDS[device] + (_TOLERANCE_SECONDS if task.options.tolerance else 0)
        self._deadline = time.monotonic() + (_THOROUGH_SECONDS if task.thorough else seconds)

    @property
    def most_values(self) -> int | None:
        """In the largest batch that pays, if a larger one was clearly seen not to."""
        rows = None if self._on_gpu or self.timing.busy else self.timing.enough_rows
        return rows and rows * self._stopwatch.item_values

    def admit(self, design: Design) -> bool:
        """Once the time is up, the design is listed as not tried."""
        if time.monotonic() < self._deadline:
            return True
        if self.workshop.task.thorough:
            self.workshop.enter(design, "not tried, for lack of time")
        else:
            self.workshop.enter(design, "not tried, for lack of time; it will be in the background")
            self.provisional = True
        return False

    def challenge(self, design: Design) -> Proven | None:
        """Return the challenger if it was proven and timed, whether or not it won."""
        proven = self.workshop.attempt(design) if self.admit(design) else None
        return proven if proven and self.race(proven) else None

    def race(self, challenger: Proven) -> bool:
        """Keep the quicker of it and the best so far. False if it did not finish."""
        try:
            self._duel(challenger)
        # Capturing a CUDA graph fails in the runtime's own classes.
        except Exception as error:
            challenger.candidate.rejected = f"it failed while it was timed: {explain(error)}"
            return False
        return True

    def _duel(self, challenger: Proven) -> None:
        engine, design = challenger.engine, challenger.design
        timing = self._stopwatch.time(engine)
        margin = _margin(design, self.best.design)

        def lead() -> float:
            return self._score(timing) / self._score(self.timing) / margin

        # By turns, so that a drift of the machine falls on both.
        for _ in range(_REMATCHES):
            if 1 / _CLOSE < lead() < _CLOSE:
                self.timing = self._stopwatch.time_again(self.best.engine, self.timing)
                timing = self._stopwatch.time_again(engine, timing)
        if 1 / _CLOSE < lead() < _CLOSE and (timing.busy or self.timing.busy):
            self.provisional = True
        self._note(self.best, self.timing)
        self._note(challenger, timing)
        if lead() > 1:
            self.best.candidate.rejected = f"beaten by the candidate {design.name!r}"
            self.best, self.timing = challenger, timing
        else:
            how = f"not {margin - 1:.0%} faster" if lead() * margin > 1 else "slower"
            challenger.candidate.rejected = f"{how} than the candidate {self.best.design.name!r}"

    def _score(self, timing: Timing) -> float:
        """A GPU is rarely full, so there the time of one item counts as much as the rate."""
        return math.sqrt(timing.rate / timing.seconds[1]) if self._on_gpu else timing.rate

    def _note(self, proven: Proven, timing: Timing) -> None:
        streams = 1 if self._on_gpu else self.workshop.task.cores
        proven.candidate.items_per_second = float(f"{timing.rate * streams:.4g}")
        proven.candidate.latency_ms = float(f"{timing.seconds[1] * 1000:.3g}")


def _margin(challenger: Design, holder: Design) -> float:
    if challenger.cuda_graphs and not holder.cuda_graphs:
        return _GRAPHS_MARGIN
    if challenger.runtime == OPENVINO and not challenger.lowered_to:
        return _OPENVINO_MARGIN
    return _MARGIN
