"""Holds the quickest proven engine so far, and decides whether another is quicker."""

import math
import shutil
import time
from collections.abc import Sequence

from tensorkiln.compiler.designs import OPENVINO, Design
from tensorkiln.compiler.trials.cases import Case
from tensorkiln.compiler.tuning.timing import Stopwatch, Timing
from tensorkiln.compiler.workshop import Built, Proven, Workshop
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
        task = workshop.task
        self.workshop = workshop
        self.stopwatch = Stopwatch(workshop.trials, task.device, batching=batching)
        self.best, self.timing = first, self.stopwatch.time(first.built.engine)
        self._note(first, self.timing)
        # It may be needed to back the winner.
        self._first_folder = first.built.folder
        self.provisional = False
        """A quicker engine may have been missed, for lack of time or of quiet."""
        seconds = _SECONDS[task.device] + (_TOLERANCE_SECONDS if task.options.tolerance else 0)
        self._deadline = time.monotonic() + (_THOROUGH_SECONDS if task.thorough else seconds)

    def has_time(self, design: Design) -> bool:
        """If not, the report says so."""
        if time.monotonic() < self._deadline:
            return True
        self.provisional = not self.workshop.task.thorough
        later = "; it will be in the background" if self.provisional else ""
        self.workshop.enter(design, f"not tried, for lack of time{later}")
        return False

    def challenge(
        self, design: Design, built: Built | None = None, samples: Sequence[Case] = ()
    ) -> Proven | None:
        """Return the challenger if it was proven, whether or not it won."""
        if not (built or self.has_time(design)):
            return None
        proven = self.workshop.attempt(design, stages=None, built=built, samples=samples)
        if proven is None:
            return None
        try:
            self._duel(proven)
        # Capturing a CUDA graph fails in the runtime's own classes.
        except Exception as error:
            proven.candidate.rejected = f"it failed while it was timed: {explain(error)}"
            return None
        return proven

    def _duel(self, challenger: Proven) -> None:
        engine, design = challenger.built.engine, challenger.built.design
        timing = self.stopwatch.time(engine)
        margin = _margin(design, self.best.built.design)

        def lead() -> float:
            return self._score(timing) / self._score(self.timing) / margin

        # By turns, so that a drift of the machine falls on both.
        for _ in range(_REMATCHES):
            if 1 / _CLOSE < lead() < _CLOSE:
                self.timing = self.stopwatch.time_again(self.best.built.engine, self.timing)
                timing = self.stopwatch.time_again(engine, timing)
        if 1 / _CLOSE < lead() < _CLOSE and (timing.busy or self.timing.busy):
            self.provisional = True
        self._note(self.best, self.timing)
        self._note(challenger, timing)
        loser = challenger
        if lead() > 1:
            loser, self.best, self.timing = self.best, challenger, timing
            loser.candidate.rejected = f"beaten by the candidate {design.name!r}"
        else:
            how = f"not {margin - 1:.0%} faster" if lead() * margin > 1 else "slower"
            loser.candidate.rejected = f"{how} than the candidate {self.best.candidate.name!r}"
        if loser.built.folder != self._first_folder:
            shutil.rmtree(loser.built.folder)

    def _score(self, timing: Timing) -> float:
        """A GPU is rarely full, so there the time of one item counts as much as the rate."""
        on_gpu = self.workshop.task.device == "cuda"
        return math.sqrt(timing.rate / timing.seconds[1]) if on_gpu else timing.rate

    def _note(self, proven: Proven, timing: Timing) -> None:
        task = self.workshop.task
        streams = task.cores if task.device == "cpu" else 1
        proven.candidate.items_per_second = float(f"{timing.rate * streams:.4g}")
        proven.candidate.latency_ms = float(f"{timing.seconds[1] * 1000:.3g}")


def _margin(challenger: Design, holder: Design) -> float:
    if challenger.cuda_graphs and not holder.cuda_graphs:
        return _GRAPHS_MARGIN
    if challenger.runtime == OPENVINO and not challenger.lowered_to:
        return _OPENVINO_MARGIN
    return _MARGIN
