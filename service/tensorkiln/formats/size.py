"""Refuses a graph that is too large or too deep, before any time is spent on it.

Functions are counted as often as they are called, because the compiler will inline them: forty
functions that each call the next one twice fit in a kilobyte.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileLimit

Body: TypeAlias = Iterable[Any]
Bodies: TypeAlias = Iterable[tuple[Hashable | None, Body]]
"""What lies inside a node: for each body, its function's name, if any, and its nodes."""


def refuse_oversized(nodes: Body, bodies_of: Callable[[Any], Bodies], limits: UploadLimits) -> None:
    _Measure(bodies_of, limits).of(nodes)


class _Size(NamedTuple):
    nodes: int
    depth: int


class _Measure:
    def __init__(self, bodies_of: Callable[[Any], Bodies], limits: UploadLimits) -> None:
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
