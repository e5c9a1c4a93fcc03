"""Says what the optimizer did, where the time goes, and what the engine's graph is."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from tensorkiln.compiler.designs import LADDER, OPENVINO, Optimization, optimize
from tensorkiln.compiler.inspection import passes, pictures, profiling
from tensorkiln.compiler.workshop import Built, Workshop
from tensorkiln.documents import MODEL_FILE
from tensorkiln.runtimes import ort

# A larger model is not optimized again for the sake of its report, which then has one pass.
_REPLAY_BYTES, _REPLAY_NODES = 128 << 20, 5000


def describe_first(workshop: Workshop, folder: Path, level: Optimization, artefacts: Path) -> None:
    """The plain ONNX Runtime engine, whose run also shows the types in the earlier graphs."""
    if _gave_up(workshop):
        return
    imported, trials = workshop.imported, workshop.trials
    model, seen = _watch(workshop, folder, {})
    with workshop.stage("inspect"), pictures.dispensable():
        # A rebuild starts from the portable model, and has no picture of the upload.
        in_source = trials.reference == "onnx" and not workshop.task.portable
        pictures.record_types(imported, seen, artefacts, in_source=in_source)
        pictures.record_optimized(model, workshop.plain.provider, seen, artefacts)
        if not trials.unverifiable:
            steps = itertools.chain(_levels_below(workshop, level), [(level.name, model)])
            workshop.report.passes += passes.describe(imported.model, steps, ort.NAME)


def describe_winner(workshop: Workshop, built: Built, artefacts: Path) -> None:
    """An engine that beat the first takes its place in the graph, the profile and the passes."""
    if _gave_up(workshop):
        return
    workshop.report.profile = None
    with pictures.dispensable():
        if built.info.runtime == OPENVINO:
            from tensorkiln.compiler.inspection import profiling_openvino

            with workshop.stage("profile"):
                model, seen = profiling_openvino.observe(built, workshop.trials)
                workshop.report.profile = seen.profile
        else:
            model, seen = _watch(workshop, _with_weights_inside(built), built.info.settings)
        with workshop.stage("inspect"):
            pictures.record_optimized(model, built.info.provider, seen, artefacts)
            step = [(built.design.name.removeprefix(f"{OPENVINO}, "), model)]
            workshop.report.passes = passes.describe(
                workshop.imported.model, step, built.info.runtime
            )


def _gave_up(workshop: Workshop) -> bool:
    return "inspect" in workshop.task.crashed or "profile" in workshop.task.crashed


def _watch(
    workshop: Workshop, folder: Path, settings: dict[str, str | int]
) -> tuple[onnx.ModelProto, profiling.Seen]:
    model, seen = onnx.load(folder / MODEL_FILE, load_external_data=False), profiling.Seen()
    info = workshop.plain.model_copy(update={"settings": settings})
    with workshop.stage("profile"), pictures.dispensable():
        seen = profiling.observe(model, folder, info, workshop.task.cores, workshop.trials)
        workshop.report.profile = seen.profile
    return model, seen


def _with_weights_inside(built: Built) -> Path:
    """A CUDA graph is one opaque launch, so its model is watched as it runs without."""
    if not built.design.cuda_graphs:
        return built.folder
    folder = Path(tempfile.mkdtemp())
    replace(built.design, cuda_graphs=False).write(folder, built.info.device)
    return folder


def _levels_below(
    workshop: Workshop, chosen: Optimization
) -> Iterator[tuple[str, onnx.ModelProto]]:
    """The graph after each level that `chosen` includes. ONNX Runtime shows only its last."""
    imported = workshop.imported
    size = sum(path.stat().st_size for path in imported.folder.iterdir())
    if size > _REPLAY_BYTES or len(imported.model.graph.node) > _REPLAY_NODES:
        return
    for lower in reversed(LADDER):
        if 0 < int(lower.level) < int(chosen.level):
            with tempfile.TemporaryDirectory() as scratch:
                step, source = replace(lower, without=chosen.without), imported.folder / MODEL_FILE
                optimize(source, Path(scratch), step, workshop.task.device, packed=False)
                model = onnx.load(Path(scratch, MODEL_FILE), load_external_data=False)
            yield lower.name, model
