"""Uploads from PyTorch and TensorFlow, against their own framework called in-process."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from benchmarks import kiln
from benchmarks.machine import CACHE, ROOT, BenchmarkError, installed
from benchmarks.models import RESNET50, Tensors
from benchmarks.originals import CASES, RESNET, SMALL
from benchmarks.report import Table, at_least, at_most, figure
from benchmarks.rounds import Sample, alternate, medians
from benchmarks.suites import Plan

BATCHES = (1, 4, 8)
SECONDS_GOALS = {SMALL: 8, RESNET: 60}


@dataclass(frozen=True)
class Original:
    name: str
    package: str
    goal: float | None
    tolerance: float | None = None

    @cached_property
    def folder(self) -> Path:
        folder = CACHE / "models" / self.name
        if not (folder / CASES).exists():
            folder.mkdir(parents=True, exist_ok=True)
            self._run("save", str(folder))
        return folder

    @cached_property
    def cases(self) -> list[tuple[Tensors, Tensors]]:
        """With the framework's own answers."""
        with np.load(self.folder / CASES) as saved:
            pairs = zip(saved["x"], saved["y"], strict=True)
            return [({"x": x[None]}, {"output_0": y[None]}) for x, y in pairs]

    def feed(self) -> Tensors:
        return self.cases[0][0]

    def loop(self, seconds: int, batch: int) -> Sample:
        return {"rate": float(self._run("loop", str(self.folder), str(seconds), str(batch)))}

    def _run(self, *arguments: str) -> str:
        command = [sys.executable, "-m", f"benchmarks.originals.{self.name}", *arguments]
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        if run.returncode:
            raise BenchmarkError(f"{self.name}: {run.stderr[-2000:]}")
        return run.stdout


TORCHSCRIPT = Original("torchscript", "torch", goal=1.8)
SAVEDMODEL = Original("savedmodel", "tensorflow", goal=None)


def compare(original: Original, plan: Plan) -> Table:
    batch = max(BATCHES, key=lambda batch: original.loop(3, batch)["rate"])
    baseline = f"{original.package} {installed(original.package)} in-process, batch {batch}"
    rows, seconds = [], 2 * plan.seconds
    with kiln.start() as ours:
        with ours.server.turn():
            for model, goal in SECONDS_GOALS.items():
                ours.tree.settle()
                # The larger comes last, and so is the version that answers.
                took = ours.upload(original.name, (original.folder / model).read_bytes())
                rows.append([f"{model}, upload to ready, s", figure(took), at_most(took, goal)])
            ours.tree.settle()
        served = partial(ours.server.measure, original, "binary", RESNET50.connections, seconds)
        contenders = {baseline: partial(original.loop, seconds, batch), kiln.NAME: served}
        samples = alternate(contenders, plan.rounds)
    rates = {name: medians(own)["rate"] for name, own in samples.items()}
    rows += [[f"{name}, images/s", figure(rate), ""] for name, rate in rates.items()]
    ratio = rates[kiln.NAME] / rates[baseline]
    rows.append(["served ÷ in-process", figure(ratio), at_least(ratio, original.goal)])
    return Table(f"ResNet-50 as {original.name}", ["measure", "value", "goal"], rows, samples)
