"""Says what the optimizer did, where the time goes, and what the engine's graph is."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from tensorkiln.compiler.designs import LADDER, OPENVINO, Design, optimize
from tensorkiln.compiler.inspection import passes, pictures, profiling
from tensorkiln.compiler.workshop import Built, Workshop
from tensorkiln.documents import MODEL_FILE

# A larger model is not optimized again for the sake of its report, which then has one pass.
_REPLAY_BYTES, _REPLAY_NODES = 128 << 20, 5000


def describe_first(workshop: Workshop, design: Design, folder: Path) -> None:
    """The plain ONNX Runtime engine, whose run also shows the types in the earlier graphs."""
    if _gave_up(workshop):
        return
    imported, trials, journal = workshop.imported, workshop.trials, workshop.journal
    model, seen = _watch(workshop, design, folder)
    with journal.stage("inspect"), pictures.dispensable():
        # A rebuild starts from the portable model, and has no picture of the upload.
        in_source = trials.reference == "onnx" and not workshop.task.portable
        pictures.record_types(imported, seen, journal.folder, in_source=in_source)
        pictures.record_optimized(model, design.provider, seen, journal.folder)
        if not trials.unverifiable:
            last = design.optimization.name, model
            steps = itertools.chain(_levels_below(workshop, design), [last])
            journal.report.passes += passes.describe(imported.model, steps, design.runtime)


def describe_winner(workshop: Workshop, built: Built) -> None:
    """An engine that beat the first takes its place in the graph, the profile and the passes."""
    if _gave_up(workshop):
        return
    design, journal = built.design, workshop.journal
    journal.report.profile = None
    with pictures.dispensable():
        if design.runtime == OPENVINO:
            # An optional extra.
            from tensorkiln.compiler.inspection.profiling_openvino import observe

            with journal.stage("profile"):
                model, seen = observe(built.folder, workshop.info_of(design), workshop.trials)
                journal.report.profile = seen.profile
        else:
            model, seen = _watch(workshop, design, _with_weights_inside(built))
        with journal.stage("inspect"):
            pictures.record_optimized(model, design.provider, seen, journal.folder)
            step = [(design.name.removeprefix(f"{OPENVINO}, "), model)]
            journal.report.passes = passes.describe(workshop.imported.model, step, design.runtime)


def _gave_up(workshop: Workshop) -> bool:
    return "inspect" in workshop.task.crashed or "profile" in workshop.task.crashed


def _watch(
    workshop: Workshop, design: Design, folder: Path
) -> tuple[onnx.ModelProto, profiling.Seen]:
    model, seen = onnx.load(folder / MODEL_FILE, load_external_data=False), profiling.Seen()
    info, journal = workshop.info_of(design), workshop.journal
    with journal.stage("profile"), pictures.dispensable():
        seen = profiling.observe(model, folder, info, workshop.task.cores, workshop.trials)
        journal.report.profile = seen.profile
    return model, seen


def _with_weights_inside(built: Built) -> Path:
    """A CUDA graph is one opaque launch, so its model is watched as it runs without."""
    if not built.design.cuda_graphs:
        return built.folder
    folder = Path(tempfile.mkdtemp())
    replace(built.design, cuda_graphs=False).write(folder)
    return folder


def _levels_below(workshop: Workshop, design: Design) -> Iterator[tuple[str, onnx.ModelProto]]:
    """The graph after each level that a design includes. ONNX Runtime shows only its last."""
    imported, chosen = workshop.imported, design.optimization
    size = sum(path.stat().st_size for path in imported.folder.iterdir())
    if size > _REPLAY_BYTES or len(imported.model.graph.node) > _REPLAY_NODES:
        return
    for lower in reversed(LADDER):
        if 0 < int(lower.level) < int(chosen.level):
            with tempfile.TemporaryDirectory() as scratch:
                step, source = replace(lower, without=chosen.without), imported.folder / MODEL_FILE
                optimize(source, Path(scratch), step, design.device, packed=False)
                model = onnx.load(Path(scratch, MODEL_FILE), load_external_data=False)
            yield lower.name, model
