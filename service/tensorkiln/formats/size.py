"""Refuses a graph that is too large or too deep, before any time is spent on it.

Functions are counted as often as they are called, because the compiler will inline them: forty
functions that each call the next one twice fit in a kilobyte. The formats that only their framework
can read are held by the limits on time and memory instead.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import onnx

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileLimit, InvalidModel
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.original import Found
from tensorkiln.formats.tensorflow import read

Body: TypeAlias = Iterable[Any]
BodiesOf: TypeAlias = Callable[[Any], Iterator[tuple[Hashable | None, Body]]]
"""Gives what lies inside a node: for each body, its function's name, if any, and its nodes."""


class _Size(NamedTuple):
    nodes: int
    depth: int


def refuse_oversized_graph(found: Found, limits: UploadLimits) -> None:
    if found.format == "onnx":
        _Measure(_onnx_bodies(found.parsed), limits).of(found.parsed.graph.node)
    elif found.format in ("graphdef", "savedmodel"):
        # A file that does not parse is for validation to refuse.
        with suppress(InvalidModel):
            graph = read.graph_def(found)
            _Measure(_tensorflow_bodies(graph), limits).of(graph.node)


class _Measure:
    def __init__(self, bodies_of: BodiesOf, limits: UploadLimits) -> None:
        self._bodies_of, self._limits = bodies_of, limits
        self._functions: dict[Hashable, _Size] = {}

    def of(self, body: Body, level: int = 0) -> _Size:
        self._check(0, level)
        nodes = depth = 0
        for node in body:
            nodes += 1
            for function, inner in self._bodies_of(node):
                size = self._of_inner(function, inner, level + 1)
                nodes, depth = nodes + size.nodes, max(depth, size.depth + 1)
            self._check(nodes, level + depth)
        return _Size(nodes, depth)

    def _of_inner(self, function: Hashable | None, body: Body, level: int) -> _Size:
        if function is None:
            return self.of(body, level)
        if function not in self._functions:
            # A function that calls itself is never inlined.
            self._functions[function] = _Size(0, 0)
            self._functions[function] = self.of(body, level)
        return self._functions[function]

    def _check(self, nodes: int, depth: int) -> None:
        if nodes > self._limits.nodes:
            raise CompileLimit(
                f"the graph has over {self._limits.nodes:,} nodes, with its functions counted at "
                "each call; raise --max-nodes"
            )
        if depth > self._limits.nesting:
            raise CompileLimit(
                f"the graph nests branches, loops and functions over {self._limits.nesting} deep; "
                "raise --max-nesting"
            )


def _onnx_bodies(model: onnx.ModelProto) -> BodiesOf:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def bodies_of(node: onnx.NodeProto) -> Iterator[tuple[Hashable | None, Body]]:
        yield from ((None, graph.node) for graph in walk.subgraphs(node))
        if (name := (node.domain, node.op_type, node.overload)) in functions:
            yield name, functions[name].node

    return bodies_of


def _tensorflow_bodies(graph: Any) -> BodiesOf:
    functions = {each.signature.name: each for each in graph.library.function}

    def bodies_of(node: Any) -> Iterator[tuple[Hashable | None, Body]]:
        called = (each.name for a in node.attr.values() for each in (a.func, *a.list.func))
        return ((n, functions[n].node_def) for n in (node.op, *called) if n in functions)

    return bodies_of
