"""Turns a design into an engine that is proven, and keeps the record of every attempt."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.compiler.designs import OPENVINO, Design
from tensorkiln.compiler.job import Task
from tensorkiln.compiler.trials.cases import Case, Trials
from tensorkiln.compiler.trials.judge import Judgement, breakdown, judge
from tensorkiln.documents import EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.report import Candidate, Report
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import Engine
from tensorkiln.runtimes.loading import load_compiled, prepare

Stage = Callable[[str], AbstractContextManager[None]]

# With a tolerance each sample is a case. An exact engine need not be run on hundreds.
_EXACT_SAMPLES, _CAPTURED_CASES = 16, 2


@dataclass(frozen=True)
class Built:
    design: Design
    info: EngineInfo
    folder: Path
    engine: Engine


@dataclass(frozen=True)
class Proven:
    built: Built
    candidate: Candidate
    judgement: Judgement


@dataclass(frozen=True)
class Workshop:
    task: Task
    imported: Imported
    trials: Trials
    plain: EngineInfo
    """Describes the model as it is, with no optimization."""
    report: Report
    stage: Stage

    def build(self, design: Design) -> Built:
        """The engine is loaded from its files, as the server will load it."""
        folder, device = Path(tempfile.mkdtemp()), self.task.device
        design.write(folder, device)
        changes: dict[str, object] = {
            "runtime": design.runtime,
            "provider": "OpenVINO CPU" if design.runtime == OPENVINO else self.plain.provider,
            "precision": design.lowered_to or self.plain.precision,
            "optimization": design.optimization.name,
            "settings": design.settings,
            "cuda_graphs": design.cuda_graphs,
            "checks_indexes": design.checks_indexes(device),
        }
        if design.runtime == OPENVINO:
            # A spare run waits for a stream, and keeps the cores from waiting for the server.
            changes["streams"] = self.task.cores + 1
        info = self.plain.model_copy(update=changes)
        # The child sees only the GPU that it builds for. Nothing is padded before it is proven.
        here = info.model_copy(update={"gpu": None, "parallel": True})
        return Built(design, info, folder, load_compiled(here, folder, self.task.cores))

    def enter(self, design: Design, rejected: str | None = None) -> Candidate:
        precision = design.lowered_to or self.plain.precision
        candidate = Candidate(
            name=design.name, runtime=design.runtime, precision=precision, rejected=rejected
        )
        self.report.candidates.append(candidate)
        return candidate

    def attempt(
        self,
        design: Design,
        *,
        stages: tuple[str, str] | None = ("optimize", "verify"),
        built: Built | None = None,
        samples: Sequence[Case] = (),
    ) -> Proven | None:
        """A lower precision is judged on `samples`, if given, and otherwise on all of them."""
        candidate = self.enter(design)
        try:
            with self.stage(stages[0]) if stages else nullcontext():
                built = built or self.build(design)
            with self.stage(stages[1]) if stages else nullcontext():
                judgement = self._judge(built, samples or self.trials.real)
                candidate.error, candidate.agreement = judgement.error, judgement.agreement
                candidate.rejected = judgement.fault or self._other_fault(built)
            if not candidate.rejected:
                return Proven(built, candidate, judgement)
        # However a design fails, another may do.
        except Exception as error:
            candidate.rejected = ort.explain(error)
        if built:
            shutil.rmtree(built.folder)
        return None

    def _judge(self, built: Built, samples: Sequence[Case]) -> Judgement:
        tolerance, generated = self.task.options.tolerance, self.trials.generated
        if built.design.lowered_to:
            prepare(built.engine, samples[0].inputs)
            return judge(built.engine, samples, tolerance)
        cases = [*generated, *(samples[:_EXACT_SAMPLES] if tolerance else samples)]
        for case in cases[:: max(1, len(cases) // _CAPTURED_CASES)][:_CAPTURED_CASES]:
            prepare(built.engine, case.inputs)
        return judge(built.engine, cases)

    def _other_fault(self, built: Built) -> str | None:
        for inputs in self.trials.refused:
            with suppress(InferenceFailed):
                built.engine.run(inputs, spread=True)
                return "it answers inputs that the original refuses"
        return built.design.lowered_to and breakdown(built.engine, self.trials.generated)
