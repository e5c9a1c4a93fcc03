"""Builds engines from the boldest down, and keeps the first that answers as the upload does."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from onnxruntime import GraphOptimizationLevel as Level

from tensorkiln.compiler import passes, pictures, profiling
from tensorkiln.compiler.compare import worst_difference
from tensorkiln.compiler.trial import Trials
from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE, Device
from tensorkiln.errors import VerificationFailed
from tensorkiln.formats.onnx import weights
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.report import Candidate, Report
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import Engine

# A larger model is not optimized again for the sake of its report, which then has one pass.
_REPLAY_BYTES, _REPLAY_NODES = 128 << 20, 5000


@dataclass(frozen=True)
class Optimization:
    name: str
    level: Level
    without: tuple[str, ...] = ()


LADDER = (
    Optimization("all", Level.ORT_ENABLE_ALL),
    # The attention fusions assume right-padded masks. Their failure should not cost the rest.
    Optimization(
        "all but attention",
        Level.ORT_ENABLE_ALL,
        without=("AttentionFusion", "EmbedLayerNormFusion", "GroupQueryAttentionFusion"),
    ),
    Optimization("extended", Level.ORT_ENABLE_EXTENDED),
    Optimization("basic", Level.ORT_ENABLE_BASIC),
    Optimization("none", Level.ORT_DISABLE_ALL),
)


@dataclass(frozen=True)
class Optimizer:
    imported: Imported
    trials: Trials
    device: Device
    precision: str
    steady: bool
    report: Report
    artefacts: Path
    """For files about the chosen engine that people will look at."""
    stage: Callable[[str], AbstractContextManager[None]]
    crashed: Sequence[str] = ()
    """The stages at which earlier attempts at this compile died."""

    def choose(self, boldest: str, folder: Path) -> tuple[str, Engine]:
        """Leave the engine in `folder`, or no folder if the portable model is to be the engine."""
        start = [optimization.name for optimization in LADDER].index(boldest)
        # Each crash of an earlier attempt costs one rung.
        rungs = LADDER[start + self.crashed.count("optimize") + self.crashed.count("verify") :]
        if not rungs:
            self.trials.unverifiable = "the runtime crashed on every attempt to build an engine"
        if self.trials.unverifiable:
            self.report.verification = self.trials.verification(error=None)
            self._describe(LADDER[-1], self.imported.reference, self.imported.folder)
            return "none", self.imported.reference
        for optimization in rungs:
            candidate = Candidate(
                name=optimization.name, runtime=ort.NAME, precision=self.precision
            )
            self.report.candidates.append(candidate)
            if engine := self._attempt(optimization, candidate, folder):
                candidate.chosen = True
                self.report.verification = self.trials.verification(candidate.error)
                self._describe(optimization, engine, folder)
                return optimization.name, engine
            shutil.rmtree(folder)
        if self.device == "cuda":
            raise VerificationFailed(
                f"even unoptimized, the GPU gives other answers: {candidate.rejected}. "
                "Upload with device=cpu"
            )
        self.trials.unverifiable = f"not even an unoptimized copy agrees: {candidate.rejected}"
        return self.choose(boldest, folder)

    def _attempt(
        self, optimization: Optimization, candidate: Candidate, folder: Path
    ) -> ort.OrtEngine | None:
        cases = self.trials.cases
        try:
            with self.stage("optimize"):
                self._write(optimization, folder)
            with self.stage("verify"):
                # Loaded from its files as the server will load it, not the session that wrote them.
                engine = ort.OrtEngine(folder, self.device, self.imported.reference.threads)
                results = [
                    engine.run(case.inputs, spread=i % 2 == 1) for i, case in enumerate(cases)
                ]
                difference = worst_difference(results, [case.outputs for case in cases])
        # However an optimization fails, the next one down may do.
        except Exception as error:
            candidate.rejected = ort.explain(error)
            return None
        candidate.error = difference.error if math.isfinite(difference.error) else None
        if difference.acceptable:
            return engine
        pairs = zip(cases, results, strict=True)
        wrong = (c for c, result in pairs if not worst_difference([result], [c.outputs]).acceptable)
        candidate.rejected = str(difference) + next((f", on {case.label}" for case in wrong), "")
        return None

    def _write(self, optimization: Optimization, folder: Path) -> None:
        folder.mkdir()
        # Weights in a file of their own, packed as the kernels want them, load by being mapped.
        entries = {"session.optimized_model_external_initializers_file_name": WEIGHTS_FILE}
        if self.device == "cpu":
            entries["session.save_external_prepacked_constant_initializers"] = "1"
        self._save(optimization, folder, entries)
        weights.inline_bodies(folder)

    def _save(self, optimization: Optimization, folder: Path, entries: dict[str, str]) -> None:
        options = ort.session_options()
        options.graph_optimization_level = optimization.level
        options.optimized_model_filepath = str(folder / MODEL_FILE)
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        source = self.imported.folder / MODEL_FILE
        ort.open_session(source, self.device, options, disabled_optimizers=optimization.without)

    def _describe(self, optimization: Optimization, engine: ort.OrtEngine, folder: Path) -> None:
        """Say what the optimizer did, where the time goes, and what the engine's graph is."""
        if "inspect" in self.crashed or "profile" in self.crashed:
            return
        model, seen = onnx.load(folder / MODEL_FILE, load_external_data=False), profiling.Seen()
        with self.stage("profile"), pictures.dispensable():
            seen = profiling.observe(
                engine, model, folder, self.device, self.trials, steady=self.steady
            )
            self.report.profile = seen.profile
        with self.stage("inspect"), pictures.dispensable():
            same_names = self.trials.reference == "onnx"
            pictures.record_types(self.imported, seen, self.artefacts, in_source=same_names)
            pictures.record_optimized(model, ort.PROVIDERS[self.device], seen, self.artefacts)
            if not self.trials.unverifiable:
                steps = itertools.chain(
                    self._levels_below(optimization), [(optimization.name, model)]
                )
                self.report.passes += passes.describe(self.imported.model, steps)

    def _levels_below(self, chosen: Optimization) -> Iterator[tuple[str, onnx.ModelProto]]:
        """The graph after each level that `chosen` includes. ONNX Runtime shows only its last."""
        source = self.imported.folder
        size = sum(path.stat().st_size for path in source.iterdir())
        if size > _REPLAY_BYTES or len(self.imported.model.graph.node) > _REPLAY_NODES:
            return
        for lower in reversed(LADDER):
            if 0 < int(lower.level) < int(chosen.level):
                with tempfile.TemporaryDirectory() as scratch:
                    step = replace(lower, without=chosen.without)
                    self._save(step, Path(scratch), {"session.disable_prepacking": "1"})
                    model = onnx.load(Path(scratch, MODEL_FILE), load_external_data=False)
                yield lower.name, model
