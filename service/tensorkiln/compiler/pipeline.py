"""The stages of a compile, in order."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from tensorkiln.compiler import batching, job, pictures, state
from tensorkiln.compiler.convert import convert
from tensorkiln.compiler.fallback import fall_back
from tensorkiln.compiler.optimize import LADDER, Optimizer
from tensorkiln.compiler.rows import is_steady
from tensorkiln.compiler.samples import read_arrays, split_samples
from tensorkiln.compiler.trial import Trials, run_trials
from tensorkiln.documents import WARMUP_FILE, Build, EngineInfo, PartRole, Portable
from tensorkiln.errors import CompileError, DeviceUnavailable, InvalidModel, UnsafeModel
from tensorkiln.formats.detect import detect
from tensorkiln.formats.onnx import walk, weights
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.report import Candidate, Report, Stage
from tensorkiln.runtimes import gpu, ort
from tensorkiln.runtimes.confined import UNCONFINED
from tensorkiln.sandbox.confine import is_complete
from tensorkiln.tensors import FLOATS, FREE, save_inputs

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
        if "convert" in task.crashed:
            crash = Candidate(name="conversion", runtime=ort.NAME, precision=original.precision)
            self.report.candidates.append(crash.model_copy(update={"rejected": "it crashed"}))
        elif imported is None and not trials.unverifiable:
            with self._stage("convert"):
                imported = convert(original, trials, context, self.report)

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
            precision=info.precision,
        )
        return described, Build(engine=info, report=self.report)

    def blame(self, error: CompileError) -> None:
        pictures.mark_culprits(error, self._make(job.IMPORT_ARTEFACTS))

    def _open(self) -> tuple[Found, Original, Context]:
        task = self._task
        with self._stage("import"):
            unpacked = self._folder / "unpacked"
            found, open_original = detect(self._parts("model"), unpacked, task.expansion_limit)
            self.format = found.format
            checkpoint = next(iter(self._parts("checkpoint").values()), None)
            holds_programs = found.format != "onnx" or checkpoint is not None
            if holds_programs and not (
                task.allow_unconfined or is_complete(self.report.confinement)
            ):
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
        if tried_in_vain and steady and _takes_any_values(imported):
            raise InvalidModel(f"the model fails on inputs of its own shapes; {trials.failure}")

        precision = _precision_of(imported.model)
        artefacts = self._make(job.BUILD_ARTEFACTS)
        optimizer = Optimizer(
            imported,
            trials,
            task.device,
            precision,
            self.report,
            artefacts,
            self._stage,
            task.crashed,
        )
        # Each crash of the optimizer costs one rung of its ladder.
        names = [optimization.name for optimization in LADDER]
        rung = names.index(task.options.optimize) + sum(
            map(task.crashed.count, ("optimize", "verify"))
        )
        if rung >= len(names):
            trials.unverifiable = "the runtime crashed on every attempt to build an engine"
        level, engine = optimizer.choose(
            names[min(rung, len(names) - 1)], self._folder / job.ENGINE_FOLDER
        )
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


def _takes_any_values(imported: Imported) -> bool:
    """Floats of fixed shapes, none of which becomes an index or a category."""
    choosy = ("Cast", "CastLike", "ArgMax", "ArgMin", "TopK", "OneHot")
    return all(
        spec.datatype in FLOATS and spec.shape is not None and FREE not in spec.shape
        for spec in imported.signature.required
    ) and not any(walk.domain_of(n) or n.op_type in choosy for n in imported.model.graph.node)


def _precision_of(model: onnx.ModelProto) -> str:
    """The type that most of the model's own numbers have."""
    kind = onnx.TensorProto
    names: dict[int, str] = {kind.FLOAT: "fp32", kind.FLOAT16: "fp16", kind.BFLOAT16: "bf16"}
    names |= {kind.DOUBLE: "fp64", kind.INT8: "int8", kind.UINT8: "int8"}
    counts: Counter[int] = Counter()
    for tensor in walk.all_tensors(model):
        counts[tensor.data_type] += math.prod(tensor.dims)
    counts.update(value.type.tensor_type.elem_type for value in model.graph.output)
    return next((names[type_] for type_, _ in counts.most_common() if type_ in names), "fp32")
