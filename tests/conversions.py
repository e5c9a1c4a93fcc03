"""For the tests of models that are converted from a framework."""

import numpy as np

from tensorkiln.runtimes.loading import COMPILED

ODD_VALUES = np.float32(
    [
        [np.nan, 1, 3, 2],
        [1, np.nan, 0, np.nan],
        [np.nan] * 4,
        [np.inf, -np.inf, 0, -1],
        [np.inf, 2, np.nan, -2],
        [1e-8, -1e-8, 3e-6, -1e-30],
        [0.5, -0.999, 50, 1e30],
    ]
)


def is_compiled(served):
    """Which of the compiled runtimes is quicker depends on the machine."""
    return served.engine["runtime"] in COMPILED
