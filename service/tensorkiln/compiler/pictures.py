"""Records the model's graph at each stage, for people to look at."""

import pkgutil
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx

from tensorkiln.errors import CompileError
from tensorkiln.formats.onnx.graph import sketch_model
from tensorkiln.formats.onnx.imported import Imported
from tensorkiln.formats.original import Context, Found
from tensorkiln.graph.document import Graph, file_of
from tensorkiln.graph.sketch import assemble

# By name, because a framework may be imported only in a confined child.
_SKETCHERS = {"onnx": "tensorkiln.formats.onnx.graph:sketch_source"}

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
    sketch = pkgutil.resolve_name(_SKETCHERS[found.format])(found, context)
    assemble(sketch).write(folder / file_of("source"))


@dispensable()
def record_imported(imported: Imported, folder: Path) -> None:
    assemble(sketch_model(imported.model)).write(folder / file_of("imported"))


@dispensable()
def record_optimized(
    model: onnx.ModelProto, provider: str, exceptions: Mapping[str, str], folder: Path
) -> None:
    """Every node runs on `provider`, but for those that `exceptions` names."""
    _write_optimized(assemble(sketch_model(model)), provider, exceptions, folder)


@dispensable()
def record_fallback(runtime: str, import_folder: Path, build_folder: Path) -> None:
    """The model runs on its own framework, so what runs is the source graph."""
    graph = Graph.read(import_folder / file_of("source"))
    graph.write(import_folder / file_of("imported"))
    _write_optimized(graph, runtime, {}, build_folder)


@dispensable()
def mark_culprits(error: CompileError, folder: Path) -> None:
    quoted = (name for match in _NAMED_NODE.findall(str(error)) for name in match if name)
    names = set(error.culprits or quoted)
    for path in folder.glob("graph-*.json"):
        graph = Graph.read(path)
        for node in graph.nodes:
            node.culprit = node.kind == "op" and node.name in names
        graph.write(path)


def _write_optimized(
    graph: Graph, provider: str, exceptions: Mapping[str, str], folder: Path
) -> None:
    for node in graph.nodes:
        if node.kind == "op":
            node.provider = exceptions.get(node.name, provider)
    graph.write(folder / file_of("optimized"))
