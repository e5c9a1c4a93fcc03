"""The stages of a compile, in order."""

from dataclasses import replace
from pathlib import Path

from tensorkiln.compiler import job
from tensorkiln.compiler.build import build
from tensorkiln.compiler.convert import convert
from tensorkiln.compiler.fallback import fall_back
from tensorkiln.compiler.inspection import pictures, state
from tensorkiln.compiler.journal import Journal
from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.compiler.trials.record import run_trials
from tensorkiln.compiler.trials.samples import read_arrays, split_samples
from tensorkiln.compiler.workshop import Workshop
from tensorkiln.documents import WARMUP_FILE, Build, Options, PartRole, Portable
from tensorkiln.errors import DeviceUnavailable, InputsNeeded, InvalidModel, UnsafeModel
from tensorkiln.formats import families
from tensorkiln.formats.detect import detect
from tensorkiln.formats.onnx import traits, weights
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.original import Context, Original
from tensorkiln.formats.unpack import refuse_oversized_zips
from tensorkiln.runtimes import gpu, ort
from tensorkiln.runtimes.hosted import UNCONFINED
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.tensors import load_inputs, save_inputs

_ROWS_A_SAMPLE = 8


class Compilation:
    def __init__(self, task: job.Task, source: Path, journal: Journal) -> None:
        self._task, self._source, self._journal = task, source, journal
        self._folder, self._report, self._stage = journal.folder, journal.report, journal.stage
        self._inspects = "inspect" not in task.crashed
        self.format: str | None = None

    def run(self) -> tuple[Portable, Build]:
        task = self._task
        if task.device == "cuda":
            _require_gpu(task.options.gpu)
        if task.portable:
            return task.portable, self._rebuild(task.portable)
        original, context = self._open()
        imported, trials = original.imported, self._try(original, context)
        if imported is None:
            imported, trials = self._convert(original, trials, context)
        if imported is None:
            built = self._fall_back(original, trials, context)
        else:
            built = self._build(imported, trials)
        return self._publish(original, imported, trials), built

    def _open(self) -> tuple[Original, Context]:
        task = self._task
        with self._stage("import"):
            unpacked = self._folder / "unpacked"
            found = detect(self._parts("model"), unpacked, task.limits)
            self.format = found.format
            for role in ("samples", "checkpoint"):
                refuse_oversized_zips(self._parts(role), task.limits)
            checkpoint = next(iter(self._parts("checkpoint").values()), None)
            may_run_programs = task.allow_unconfined or is_complete(self._report.confinement)
            if (found.format != "onnx" or checkpoint) and not may_run_programs:
                raise UnsafeModel(UNCONFINED)
            families.check_size(found, task.limits)
            context = self._context(task.options)
        if self._inspects:
            with self._stage("inspect"):
                pictures.record_source(found, context, self._folder)
                artefacts = self._folder / job.IMPORT_ARTEFACTS
                dropped = state.record_state(found, checkpoint, context, artefacts)
                self._report.training_bytes_dropped = dropped
        with self._stage("validate"):
            return families.open_original(found, context), context

    def _rebuild(self, portable: Portable) -> Build:
        """From the portable model, which was proven against the upload and needs no framework."""
        task, signature = self._task, portable.signature
        with self._stage("import"):
            files = {name: self._source / name for name in portable.files if name != WARMUP_FILE}
            found = detect(files, self._folder / "unpacked", task.limits)
            # The upload's own options have been applied to it already.
            context = self._context(Options(output=[spec.name for spec in signature.outputs]))
        with self._stage("validate"):
            original = families.open_original(found, context)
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
        (scratch := self._folder / "work").mkdir()
        return Context(options, task.device, task.cores, scratch, samples)

    def _try(self, original: Original, context: Context) -> Trials:
        # A tolerance must hold for each row by itself, as it may be all of a request.
        rows = 1 if self._task.options.tolerance else _ROWS_A_SAMPLE
        with self._stage("trial"):
            arrays = context.samples
            samples = split_samples(arrays, original.signature, rows) if arrays else []
            return run_trials(original, samples, generate="trial" not in self._task.crashed)

    def _convert(
        self, original: Original, trials: Trials, context: Context
    ) -> tuple[Imported | None, Trials]:
        if self._inspects:
            with self._stage("inspect"):
                pictures.record_source_types(original, trials, self._folder)
        if trials.unverifiable:
            return None, trials
        with self._stage("convert"):
            crashed = "convert" in self._task.crashed
            return convert(original, trials, context, self._report, crashed=crashed)

    def _build(self, imported: Imported, trials: Trials) -> Build:
        if self._inspects:
            with self._stage("inspect"):
                pictures.record_imported(imported, self._folder)
        workshop = Workshop(self._task, imported, trials, self._journal)
        tried_in_vain = not trials.cases and "trial" not in self._task.crashed
        takes_any_values = traits.takes_any_values(imported.model, imported.signature)
        if tried_in_vain and workshop.steady and takes_any_values:
            raise InvalidModel(f"the model fails on inputs of its own shapes; {trials.failure}")
        return build(workshop)

    def _fall_back(self, original: Original, trials: Trials, context: Context) -> Build:
        with self._stage("verify"):
            portable = self._folder / job.PORTABLE_FOLDER
            info = fall_back(original, trials, context, self._report, portable)
        if original.runtime == "tensorflow":
            self._report.training_bytes_dropped = 0  # It serves the upload whole.
        pictures.record_fallback(original.runtime, self._folder)
        return Build(engine=info, report=self._report)

    def _publish(self, original: Original, imported: Imported | None, trials: Trials) -> Portable:
        folder = self._folder / job.PORTABLE_FOLDER
        with self._stage("publish"):
            if imported:
                weights.save(imported.model, imported.folder, folder)
            if trials.cases:
                save_inputs(folder / WARMUP_FILE, trials.cases[0].inputs, trials.signature)
        return Portable(
            format=self.format,
            runtime=ort.NAME if imported else original.runtime,
            signature=trials.signature,
            signature_name=original.signature_name,
            other_signatures=list(original.other_signatures),
            precision=traits.precision_of(imported.model) if imported else original.precision,
        )

    def _parts(self, role: PartRole) -> dict[str, Path]:
        parts = (part for part in self._task.parts if part.role == role)
        return {part.filename: self._source / part.sha256 for part in parts}


def _require_gpu(number: int) -> None:
    gpu.select(number)
    try:
        gpu.check_gpu()
    except DeviceUnavailable as error:
        raise DeviceUnavailable(
            f"the GPU works on this machine, but not in the confined compile process: {error}. "
            "Upload with device=cpu to do without it"
        ) from None
