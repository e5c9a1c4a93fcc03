"""The stages of a compile, in order."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from tensorkiln.compiler import batching, optimize, trial
from tensorkiln.compiler.job import ENGINE_FOLDER, PORTABLE_FOLDER, Task
from tensorkiln.compiler.samples import read_samples
from tensorkiln.documents import WARMUP_FILE, Build, EngineInfo, Portable, Report, Stage
from tensorkiln.errors import DeviceUnavailable
from tensorkiln.formats import onnx as onnx_format
from tensorkiln.formats import strangers
from tensorkiln.formats.onnx import Imported, walk, weights
from tensorkiln.formats.onnx.read import find_model
from tensorkiln.formats.unpack import unpack
from tensorkiln.runtimes import gpu, ort
from tensorkiln.tensors import save_inputs

# A run shorter than this loses more by waking threads than it gains from them.
_PARALLEL_SECONDS = 0.001


class Compilation:
    def __init__(self, task: Task, source: Path, folder: Path) -> None:
        self._task = task
        self._source = source
        self._folder = folder
        self.report = Report()
        self.format: str | None = None

    def run(self) -> tuple[Portable, Build]:
        task, report = self._task, self.report
        if task.device == "cuda":
            _require_gpu()
        imported = self._import()
        precision = _precision_of(imported.model)

        with self._stage("trial"):
            given = [self._source / part.sha256 for part in task.parts if part.role == "samples"]
            samples = read_samples(given[0], imported.signature) if given else []
            trials = trial.run_trials(imported, samples, generate=not task.cautious)

        optimizer = optimize.Optimizer(
            imported, trials, task.device, precision, report, self._stage
        )
        level, engine = optimizer.choose(task.options.optimize, self._folder / ENGINE_FOLDER)

        with self._stage("batching"):
            verdict = batching.decide(imported, trials, engine, task.options)

        with self._stage("publish"):
            folder = self._make(PORTABLE_FOLDER)
            weights.save(imported.model, imported.folder, folder)
            if trials.cases:
                save_inputs(folder / WARMUP_FILE, trials.cases[0].inputs, imported.signature)

        info = EngineInfo(
            runtime=ort.NAME,
            provider=ort.PROVIDERS[task.device],
            device=task.device,
            precision=precision,
            optimization=level,
            batching=verdict.batching,
            batching_reason=verdict.reason,
            steady=trials.steady,
            parallel=not trials.cases or trials.slowest > _PARALLEL_SECONDS,
        )
        portable = Portable(format="onnx", signature=trials.signature, precision=precision)
        return portable, Build(engine=info, report=report)

    def _import(self) -> Imported:
        task = self._task
        with self._stage("import"):
            parts = {p.filename: self._source / p.sha256 for p in task.parts if p.role == "model"}
            upload = unpack(parts, self._folder / "unpacked", task.expansion_limit)
            if (found := find_model(upload)) is None:
                raise strangers.refusal(upload)
            name, model = found
            self.format = "onnx"
        with self._stage("validate"):
            folder = self._make("imported")
            labels = onnx_format.normalize(model, name, upload, task.options, folder)
            return onnx_format.load(model, labels, folder, task.device, task.cores)

    def _make(self, name: str) -> Path:
        (self._folder / name).mkdir()
        return self._folder / name

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """Time a block. A stage that is entered again adds to its time."""
        stage = next((each for each in self.report.stages if each.name == name), None)
        if stage is None:
            self.report.stages.append(stage := Stage(name=name, seconds=0))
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
