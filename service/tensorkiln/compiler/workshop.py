"""Turns a design into an engine that is proven, and keeps the record of every attempt."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from weakref import finalize

from tensorkiln.compiler.designs import Design
from tensorkiln.compiler.job import Task
from tensorkiln.compiler.journal import Journal
from tensorkiln.compiler.rows import is_steady
from tensorkiln.compiler.trials.cases import Case, Trials
from tensorkiln.compiler.trials.judge import Judgement, breakdown, judge, missed_refusal
from tensorkiln.documents import EngineInfo
from tensorkiln.formats.onnx import traits
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.report import Candidate
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import Engine
from tensorkiln.runtimes.loading import load_compiled, prepare

# With a tolerance each sample is a case. An exact engine need not be run on hundreds.
_EXACT_SAMPLES, _CAPTURED_CASES = 16, 2
# A run shorter than this loses more by waking threads than it gains from them.
_PARALLEL_SECONDS = 0.001
# One run has the GPU while the next is put together.
_GPU_STREAMS = 2


@dataclass(frozen=True)
class Built:
    design: Design
    folder: Path
    """It is removed when the engine is freed."""
    engine: Engine


@dataclass(frozen=True)
class Proven(Built):
    candidate: Candidate
    judgement: Judgement


@dataclass(frozen=True)
class Workshop:
    task: Task
    imported: Imported
    trials: Trials
    journal: Journal

    @cached_property
    def precision(self) -> str:
        """The model's own."""
        return traits.precision_of(self.imported.model)

    @cached_property
    def steady(self) -> bool:
        return is_steady(self.imported.model, self.imported.signature)

    def info_of(self, design: Design) -> EngineInfo:
        """Before batching has been decided."""
        on_gpu = design.device == "cuda"
        return EngineInfo(
            runtime=design.runtime,
            provider=design.provider,
            device=design.device,
            gpu=self.task.options.gpu if on_gpu else None,
            precision=design.lowered_to or self.precision,
            optimization=design.optimization.name,
            settings=design.settings,
            cuda_graphs=design.cuda_graphs,
            checks_indexes=design.checks_indexes,
            refuses_empty=traits.is_recurrent(self.imported.model),
            batching=False,
            batching_reason="",
            steady=self.steady,
            parallel=not self.trials.cases or self.trials.slowest > _PARALLEL_SECONDS,
            streams=_GPU_STREAMS if on_gpu else None,
        )

    def attempt(self, design: Design) -> Proven | None:
        try:
            built = self.build(design)
        # However a design fails, another may do.
        except Exception as error:
            self.enter(design, ort.explain(error))
            return None
        return self.prove(built, self.trials.real)

    def build(self, design: Design) -> Built:
        """The engine is loaded from its files, as the server will load it."""
        folder = Path(tempfile.mkdtemp())
        # The child sees only the GPU that it builds for.
        info = self.info_of(design).model_copy(update={"gpu": None, "parallel": True})
        with self.journal.stage("optimize"):
            design.write(folder)
            engine = load_compiled(info, self.trials.signature, folder, self.task.cores)
        finalize(engine, shutil.rmtree, folder, ignore_errors=True)
        return Built(design, folder, engine)

    def prove(self, built: Built, samples: Sequence[Case]) -> Proven | None:
        candidate = self.enter(built.design)
        try:
            with self.journal.stage("verify"):
                judgement = self._judge(built, samples)
                candidate.error, candidate.agreement = judgement.error, judgement.agreement
                candidate.rejected = judgement.fault or self._other_fault(built)
        except Exception as error:
            candidate.rejected = ort.explain(error)
        if candidate.rejected:
            return None
        return Proven(built.design, built.folder, built.engine, candidate, judgement)

    def enter(self, design: Design, rejected: str | None = None) -> Candidate:
        """List a design in the report."""
        precision = design.lowered_to or self.precision
        candidate = Candidate(
            name=design.name, runtime=design.runtime, precision=precision, rejected=rejected
        )
        self.journal.report.candidates.append(candidate)
        return candidate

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
        if fault := missed_refusal(built.engine, self.trials.refused):
            return f"it {fault}"
        return built.design.lowered_to and breakdown(built.engine, self.trials.generated)
