"""The stages of a compile, in order."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorkiln.compiler import batching, job, pictures, state
from tensorkiln.compiler.convert import convert
from tensorkiln.compiler.fallback import fall_back
from tensorkiln.compiler.optimize import Optimizer
from tensorkiln.compiler.rows import is_steady
from tensorkiln.compiler.samples import read_arrays, split_samples
from tensorkiln.compiler.trial import Trials, run_trials
from tensorkiln.documents import WARMUP_FILE, Build, EngineInfo, PartRole, Portable
from tensorkiln.errors import CompileError, DeviceUnavailable, InvalidModel, UnsafeModel
from tensorkiln.formats.detect import detect
from tensorkiln.formats.onnx import traits, weights
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.report import Report, Stage
from tensorkiln.runtimes import gpu, ort
from tensorkiln.runtimes.hosted import UNCONFINED
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.tensors import save_inputs

# A run shorter than this loses more by waking threads than it gains from them.
_PARALLEL_SECONDS = 0.001


class Compilation:
    def __init__(self, task: job.Task, source: Path, folder: Path, confinement: list[str]) -> None:
        self._task = task
        self._source = source
        self._folder = folder
        self.report = Report(confinement=confinement)
        self.format: str | None = None

    def run(self) -> tuple[Portable, Build]:
        task = self._task
        if task.device == "cuda":
            _require_gpu()
        found, original, context = self._open()

        with self._stage("trial"):
            samples = split_samples(context.samples, original.signature) if context.samples else []
            trials = run_trials(original, samples, generate="trial" not in task.crashed)

        imported = original.imported
        if imported is None and "inspect" not in task.crashed:
            with self._stage("inspect"):
                artefacts = self._make(job.IMPORT_ARTEFACTS)
                pictures.record_source_types(found, context, original.loaded, trials, artefacts)
        if imported is None and not trials.unverifiable:
            with self._stage("convert"):
                imported = convert(
                    original, trials, context, self.report, "convert" in task.crashed
                )

        portable = self._make(job.PORTABLE_FOLDER)
        if imported is None:
            with self._stage("verify"):
                info = fall_back(original, trials, context, self.report, portable)
            if original.runtime == "tensorflow":
                self.report.training_bytes_dropped = 0  # It serves the upload whole.
            folders = map(self._make, (job.IMPORT_ARTEFACTS, job.BUILD_ARTEFACTS))
            pictures.record_fallback(original.runtime, *folders)
        else:
            info = self._build(imported, trials)

        with self._stage("publish"):
            if imported is not None:
                weights.save(imported.model, imported.folder, portable)
            if trials.cases:
                save_inputs(portable / WARMUP_FILE, trials.cases[0].inputs, trials.signature)
        described = Portable(
            format=self.format,
            runtime=info.runtime,
            signature=trials.signature,
            signature_name=original.signature_name,
            other_signatures=list(original.other_signatures),
            precision=info.precision,
        )
        return described, Build(engine=info, report=self.report)

    def blame(self, error: CompileError) -> None:
        pictures.mark_culprits(error, self._make(job.IMPORT_ARTEFACTS))

    def _open(self) -> tuple[Found, Original, Context]:
        task = self._task
        with self._stage("import"):
            unpacked = self._folder / "unpacked"
            found, open_original = detect(self._parts("model"), unpacked, task.limits)
            self.format = found.format
            checkpoint = next(iter(self._parts("checkpoint").values()), None)
            may_run_programs = task.allow_unconfined or is_complete(self.report.confinement)
            if (found.format != "onnx" or checkpoint) and not may_run_programs:
                raise UnsafeModel(UNCONFINED)
            samples = next(map(read_arrays, self._parts("samples").values()), {})
            context = Context(task.options, task.device, task.cores, self._make("work"), samples)
        if "inspect" not in task.crashed:
            with self._stage("inspect"):
                artefacts = self._make(job.IMPORT_ARTEFACTS)
                pictures.record_source(found, context, artefacts)
                dropped = state.record_state(found, checkpoint, context, artefacts)
                self.report.training_bytes_dropped = dropped
        with self._stage("validate"):
            return found, open_original(found, context), context

    def _build(self, imported: Imported, trials: Trials) -> EngineInfo:
        task = self._task
        if "inspect" not in task.crashed:
            with self._stage("inspect"):
                pictures.record_imported(imported, self._make(job.IMPORT_ARTEFACTS))
        steady = is_steady(imported.model, imported.signature)
        tried_in_vain = not trials.cases and "trial" not in task.crashed
        if tried_in_vain and steady and traits.takes_any_values(imported.model, imported.signature):
            raise InvalidModel(f"the model fails on inputs of its own shapes; {trials.failure}")

        precision = traits.precision_of(imported.model)
        artefacts = self._make(job.BUILD_ARTEFACTS)
        optimizer = Optimizer(
            imported,
            trials,
            task.device,
            precision,
            steady,
            self.report,
            artefacts,
            self._stage,
            task.crashed,
        )
        level, engine = optimizer.choose(task.options.optimize, self._folder / job.ENGINE_FOLDER)
        with self._stage("batching"):
            if "batching" in task.crashed:
                verdict = batching.Verdict(False, "the runtime crashed on a trial batch")
            else:
                verdict = batching.decide(imported, trials, engine, task.options)
        return EngineInfo(
            runtime=ort.NAME,
            provider=ort.PROVIDERS[task.device],
            device=task.device,
            precision=precision,
            optimization=level,
            batching=verdict.batching,
            batching_reason=verdict.reason,
            batching_aligned=verdict.aligned,
            steady=steady,
            parallel=not trials.cases or trials.slowest > _PARALLEL_SECONDS,
        )

    def _parts(self, role: PartRole) -> dict[str, Path]:
        parts = (part for part in self._task.parts if part.role == role)
        return {part.filename: self._source / part.sha256 for part in parts}

    def _make(self, name: str) -> Path:
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """Time a block. A stage that is entered again adds to its time."""
        stage = next((each for each in self.report.stages if each.name == name), None)
        if stage is None:
            self.report.stages.append(stage := Stage(name=name, seconds=0))
        (self._folder / job.STAGE_FILE).write_text(name)
        start = time.perf_counter()
        try:
            yield
        finally:
            stage.seconds = round(stage.seconds + time.perf_counter() - start, 6)


def _require_gpu() -> None:
    try:
        gpu.check_gpu()
    except DeviceUnavailable as error:
        raise DeviceUnavailable(
            f"the GPU works on this machine, but not in the confined compile process: {error}. "
            "Upload with device=cpu to do without it"
        ) from None
