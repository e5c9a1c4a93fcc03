"""Models in their own frameworks. Each module is a program, so that no two share a process.

python -m benchmarks.originals.NAME save FOLDER
python -m benchmarks.originals.NAME loop FOLDER SECONDS BATCH
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.float32]
SMALL, RESNET, CASES = "small", "resnet50", "cases.npz"


def main(
    save: Callable[[Path], None], load: Callable[[Path], Callable[[Images], Any]], image: list[int]
) -> None:
    command, folder = sys.argv[1], Path(sys.argv[2])
    random = np.random.default_rng(0)
    if command == "save":
        save(folder)
        images = random.standard_normal((4, *image), np.float32)
        np.savez(folder / CASES, x=images, y=load(folder)(images))
        return
    run, seconds, batch = load(folder), float(sys.argv[3]), int(sys.argv[4])
    images = random.standard_normal((batch, *image), np.float32)
    for _ in range(4):  # Both frameworks optimize during their first runs.
        run(images)
    runs, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        run(images)
        runs += 1
    print(runs * batch / (time.perf_counter() - start))
