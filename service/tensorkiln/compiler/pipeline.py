"""The stages of a compile, in order."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tensorkiln.compiler import job
from tensorkiln.compiler.build import build
from tensorkiln.compiler.convert import convert
from tensorkiln.compiler.fallback import fall_back
from tensorkiln.compiler.inspection import pictures, state
from tensorkiln.compiler.rows import is_steady
from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.compiler.trials.record import run_trials
from tensorkiln.compiler.trials.samples import read_arrays, split_samples
from tensorkiln.compiler.workshop import Workshop
from tensorkiln.documents import WARMUP_FILE, Build, EngineInfo, Options, PartRole, Portable
from tensorkiln.errors import (
    CompileError,
    DeviceUnavailable,
    InputsNeeded,
    InvalidModel,
    UnsafeModel,
)
from tensorkiln.formats.detect import detect
from tensorkiln.formats.onnx import traits, weights
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.report import Report, Stage
from tensorkiln.runtimes import gpu, ort
from tensorkiln.runtimes.hosted import UNCONFINED
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.tensors import load_inputs, save_inputs

# A run shorter than this loses more by waking threads than it gains from them.
_PARALLEL_SECONDS = 0.001
# One run has the GPU while the next is put together.
_GPU_STREAMS = 2
_ROWS_A_SAMPLE = 8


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
            _require_gpu(task.options.gpu)
        if task.portable:
            return task.portable, self._rebuild(task.portable)
        found, original, context = self._open()
        trials = self._try(original, context)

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
            built, runtime, precision = (
                Build(engine=info, report=self.report),
                info.runtime,
                info.precision,
            )
        else:
            built = self._build(imported, trials)
            runtime, precision = ort.NAME, traits.precision_of(imported.model)

        with self._stage("publish"):
            if imported is not None:
                weights.save(imported.model, imported.folder, portable)
            if trials.cases:
                save_inputs(portable / WARMUP_FILE, trials.cases[0].inputs, trials.signature)
        described = Portable(
            format=self.format,
            runtime=runtime,
            signature=trials.signature,
            signature_name=original.signature_name,
            other_signatures=list(original.other_signatures),
            precision=precision,
        )
        return described, built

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
            context = self._context(task.options)
        if "inspect" not in task.crashed:
            with self._stage("inspect"):
                artefacts = self._make(job.IMPORT_ARTEFACTS)
                pictures.record_source(found, context, artefacts)
                dropped = state.record_state(found, checkpoint, context, artefacts)
                self.report.training_bytes_dropped = dropped
        with self._stage("validate"):
            return found, open_original(found, context), context

    def _rebuild(self, portable: Portable) -> Build:
        """From the portable model, which was proven against the upload and needs no framework."""
        task, signature = self._task, portable.signature
        with self._stage("import"):
            files = {name: self._source / name for name in portable.files if name != WARMUP_FILE}
            found, open_original = detect(files, self._folder / "unpacked", task.limits)
            # The upload's own options have been applied to it already.
            context = self._context(Options(output=[spec.name for spec in signature.outputs]))
        with self._stage("validate"):
            original = open_original(found, context)
        assert original.imported
        imported = replace(original.imported, signature=signature)
        warmup = self._source / WARMUP_FILE
        examples = [load_inputs(warmup, signature)] if warmup.exists() else []
        hints = replace(original.hints, examples=examples)
        original = replace(original, imported=imported, signature=signature, hints=hints)
        return self._build(imported, self._try(original, context))

    def _context(self, options: Options) -> Context:
        task = self._task
        samples = next(map(read_arrays, self._parts("samples").values()), {})
        if task.options.tolerance and not samples:
            raise InputsNeeded(
                "tolerance needs real inputs, since an error measured on noise says little about "
                "real data; send an .npz of them as the multipart part 'samples'"
            )
        return Context(options, task.device, task.cores, self._make("work"), samples)

    def _try(self, original: Original, context: Context) -> Trials:
        # A tolerance must hold for each row by itself, as it may be all of a request.
        rows = 1 if self._task.options.tolerance else _ROWS_A_SAMPLE
        with self._stage("trial"):
            arrays = context.samples
            samples = split_samples(arrays, original.signature, rows) if arrays else []
            return run_trials(original, samples, generate="trial" not in self._task.crashed)

    def _build(self, imported: Imported, trials: Trials) -> Build:
        task = self._task
        if "inspect" not in task.crashed:
            with self._stage("inspect"):
                pictures.record_imported(imported, self._make(job.IMPORT_ARTEFACTS))
        steady = is_steady(imported.model, imported.signature)
        tried_in_vain = not trials.cases and "trial" not in task.crashed
        if tried_in_vain and steady and traits.takes_any_values(imported.model, imported.signature):
            raise InvalidModel(f"the model fails on inputs of its own shapes; {trials.failure}")

        on_gpu = task.device == "cuda"
        plain = EngineInfo(
            runtime=ort.NAME,
            provider=ort.PROVIDERS[task.device],
            device=task.device,
            gpu=task.options.gpu if on_gpu else None,
            precision=traits.precision_of(imported.model),
            optimization="none",
            batching=False,
            batching_reason="",
            refuses_empty=traits.is_recurrent(imported.model),
            steady=steady,
            parallel=not trials.cases or trials.slowest > _PARALLEL_SECONDS,
            streams=_GPU_STREAMS if on_gpu else None,
        )
        workshop = Workshop(task, imported, trials, plain, self.report, self._stage)
        return build(workshop, self._folder / job.ENGINE_FOLDER, self._make(job.BUILD_ARTEFACTS))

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


def _require_gpu(number: int) -> None:
    gpu.select(number)
    try:
        gpu.check_gpu()
    except DeviceUnavailable as error:
        raise DeviceUnavailable(
            f"the GPU works on this machine, but not in the confined compile process: {error}. "
            "Upload with device=cpu to do without it"
        ) from None
