"""Records the model's graph at each stage, for people to look at. `folder` is always the job's."""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx

from tensorkiln.compiler import job
from tensorkiln.compiler.inspection import sightings
from tensorkiln.compiler.inspection.profiling import Seen
from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.errors import CompileError
from tensorkiln.formats import families
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.onnx.sketch import sketch_model
from tensorkiln.formats.original import Context, Found, Original
from tensorkiln.graph.document import Graph, Stage, file_of
from tensorkiln.graph.sketch import Type, assemble

# How the runtimes and the frameworks name a node in their messages.
_NAMED_NODE = re.compile(
    r"""\bnode:?\ (?:with\ name\ )?'(.+?)'(?!\w) | \bnode\ ?\((.+?)\)(?!\w) | \bName:'(.+?)'(?!\w)
    | \{\{node\ (.+?)\}\} | \bNode:(\S+)""",
    re.IGNORECASE | re.VERBOSE,
)


@contextmanager
def dispensable() -> Iterator[None]:
    """For work whose failure must neither fail the compile nor hide why it failed."""
    try:
        yield
    except Exception:
        traceback.print_exc()


@dispensable()
def record_source(found: Found, context: Context, folder: Path) -> None:
    """Called before validation, so the graph may be broken in any way."""
    assemble(families.sketch_source(found, context)).write(_path(folder, "source"))


@dispensable()
def record_source_types(original: Original, trials: Trials, folder: Path) -> None:
    """Add what a framework's file does not state, now that the model is open and has run."""
    graph = assemble(original.sketch()) if original.sketch else Graph.read(_path(folder, "source"))
    ends = {spec.name: spec for spec in (*trials.signature.outputs, *trials.signature.inputs)}
    for edge in graph.edges:
        for node in (graph.nodes[edge.source], graph.nodes[edge.target]):
            if node.step is None and (spec := ends.get(node.name)) and edge.shape is None:
                edge.datatype, edge.shape = edge.datatype or spec.datatype, spec.shape
    if original.watch and trials.cases:
        with dispensable():
            runs = [case.inputs for case in sightings.cases_to_watch(trials)]
            seen = original.watch(runs)
            _fill(graph, sightings.agree(seen, trust_sizes=sightings.vary_every_free_size(trials)))
    graph.write(_path(folder, "source"))


@dispensable()
def record_imported(imported: Imported, folder: Path) -> None:
    assemble(sketch_model(imported.model)).write(_path(folder, "imported"))


@dispensable()
def record_types(imported: Imported, seen: Seen, folder: Path, *, in_source: bool) -> None:
    """Where inference lost track of the shapes, let it go on from those seen in a run."""
    edges = Graph.read(_path(folder, "imported")).edges
    lost = {edge.tensor for edge in edges if edge.shape is None} & seen.types.keys()
    if not lost:
        return
    graph = assemble(sketch_model(imported.model, {name: seen.types[name] for name in lost}))
    _fill(graph, seen.types)
    graph.write(_path(folder, "imported"))
    if in_source:
        source = Graph.read(_path(folder, "source"))
        # Sizes that follow from `input=` are not the upload's own.
        if _input_shapes(graph).items() <= _input_shapes(source).items():
            _fill(source, _types_in(graph))
            source.write(_path(folder, "source"))


@dispensable()
def record_optimized(model: onnx.ModelProto, provider: str, seen: Seen, folder: Path) -> None:
    """Nodes that were not seen to run elsewhere run on `provider`."""
    graph = assemble(sketch_model(model))
    # ONNX cannot infer types through the runtime's own ops, but most tensors keep their names.
    _fill(graph, _types_in(Graph.read(_path(folder, "imported"))))
    _fill(graph, seen.types)
    _write_optimized(graph, provider, seen.providers, folder)


@dispensable()
def record_fallback(runtime: str, folder: Path) -> None:
    """The model runs on its own framework, so what runs is the source graph."""
    graph = Graph.read(_path(folder, "source"))
    graph.write(_path(folder, "imported"))
    _write_optimized(graph, runtime, {}, folder)


@dispensable()
def mark_culprits(error: CompileError, folder: Path) -> None:
    quoted = (name for match in _NAMED_NODE.findall(str(error)) for name in match if name)
    names = set(error.culprits or quoted)
    # PyTorch's nodes have no names that their author would know, so its errors name the op.
    ops = set(re.findall(r"\w+::\w+", str(error)))
    for path in (folder / job.IMPORT_ARTEFACTS).glob("graph-*.json"):
        graph = Graph.read(path)
        blamed = [node for node in graph.nodes if node.name in names or node.op in ops]
        # With no op to blame, it is an output that nothing computes.
        for node in [node for node in blamed if node.kind == "op"] or blamed:
            node.culprit = True
        graph.write(path)


def _path(folder: Path, stage: Stage) -> Path:
    artefacts = job.BUILD_ARTEFACTS if stage == "optimized" else job.IMPORT_ARTEFACTS
    return folder / artefacts / file_of(stage)


def _write_optimized(
    graph: Graph, provider: str, exceptions: Mapping[str, str], folder: Path
) -> None:
    for node in graph.nodes:
        if node.kind == "op":
            node.provider = exceptions.get(node.name, provider)
    graph.write(_path(folder, "optimized"))


def _input_shapes(graph: Graph) -> dict[str, tuple[int, ...] | None]:
    return {e.tensor: e.shape for e in graph.edges if graph.nodes[e.source].kind == "input"}


def _types_in(graph: Graph) -> dict[str, Type]:
    return {edge.tensor: Type(edge.datatype, edge.shape) for edge in graph.edges}


def _fill(graph: Graph, types: Mapping[str, Type]) -> None:
    for edge in graph.edges:
        datatype, shape = types.get(edge.tensor, Type())
        edge.datatype = edge.datatype or datatype
        edge.shape = shape if edge.shape is None else edge.shape
