"""The graph document: what the compiler stores for each stage, and what clients get as JSON."""

from collections.abc import Set
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import msgspec

Stage: TypeAlias = Literal["source", "imported", "optimized"]
Kind: TypeAlias = Literal["op", "input", "output", "missing"]


def file_of(stage: Stage) -> str:
    return f"graph-{stage}.json"


class Node(msgspec.Struct, gc=False):
    id: int
    name: str
    op: str
    kind: Kind
    attributes: dict[str, Any] = {}
    provider: str | None = None
    scope: str = ""
    step: int | None = None
    """The op's place in execution order. The nodes of a body have that of the op around them."""
    parent: int | None = None
    body: str | None = None
    """Which of the bodies of the control-flow op `parent` this node lies in."""
    culprit: bool = False


class Edge(msgspec.Struct, gc=False, rename={"source": "from", "target": "to"}):
    source: int
    target: int
    slot: int
    tensor: str
    datatype: str | None
    shape: tuple[int, ...] | None


class Graph(msgspec.Struct):
    nodes: list[Node]
    """The ops of each graph or body are in execution order, as far as there is one."""
    edges: list[Edge]

    @classmethod
    def read(cls, path: Path) -> Self:
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.encode(self))

    def part(self, ids: Set[int]) -> "Graph":
        """These nodes, with the inputs and outputs of the model that they touch."""
        ends = {node.id for node in self.nodes if node.step is None}
        kept = set(ids)
        for edge in self.edges:
            if edge.source in ids or edge.target in ids:
                kept |= ends & {edge.source, edge.target}
        return Graph(
            [node for node in self.nodes if node.id in kept],
            [edge for edge in self.edges if edge.source in kept and edge.target in kept],
        )

    def window(self, first: int, last: int | None) -> "Graph":
        if not first and last is None:
            return self
        steps = range(first, len(self.nodes) if last is None else last)
        return self.part({n.id for n in self.nodes if n.step is not None and n.step in steps})
