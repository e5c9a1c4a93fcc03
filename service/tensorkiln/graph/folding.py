"""Folds a large graph into few enough boxes to lay out and to read.

Nodes are grouped by control-flow body and by name scope, and where those leave too many side by
side, into runs of neighbours. The drawing then opens as many groups as its budget allows.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.graph.document import Edge, Graph, Node

# Scopes stand for many edges each, so fewer of them than of nodes may lie side by side.
_MOST_MEMBERS, _MOST_SCOPES = 100, 30
_RUN = 10
_EDGES_PER_BOX = 4
_DEEPEST = 32


@dataclass(eq=False)
class Scope:
    label: str
    members: list["Box"]
    id: int = 0


Box: TypeAlias = Node | Scope
_Path: TypeAlias = tuple[str, ...]


def nodes_in(box: Box) -> Iterator[Node]:
    if isinstance(box, Node):
        yield box
    else:
        for member in box.members:
            yield from nodes_in(member)


def scopes_of(graph: Graph) -> list[Scope]:
    """All scopes, each at the index that is its id. The first is the whole graph."""
    paths: dict[int, _Path] = {}
    names = {node.id: node.name for node in graph.nodes}
    for node in graph.nodes:
        own = tuple(filter(None, node.scope.split("/")))
        if node.parent is not None:
            owner = names[node.parent].rpartition("/")[2]
            own = (*paths[node.parent], f"{owner}: {node.body}", *own)
        paths[node.id] = own[:_DEEPEST]
    inputs, outputs = (
        [node for node in graph.nodes if node.step is None and (node.kind == "output") is last]
        for last in (False, True)
    )
    ops = _group([node for node in graph.nodes if node.step is not None], paths, 0)
    scopes = [Scope("", [*_runs([*inputs]), *ops, *_runs([*outputs])])]
    for scope in scopes:
        for member in scope.members:
            if isinstance(member, Scope):
                member.id = len(scopes)
                scopes.append(member)
    return scopes


def _group(nodes: list[Node], paths: dict[int, _Path], depth: int) -> list[Box]:
    groups: dict[str | int, list[Node]] = defaultdict(list)
    for node in nodes:
        path = paths[node.id]
        groups[path[depth] if depth < len(path) else node.id].append(node)
    members: list[Box] = []
    for group in groups.values():
        inner: list[Box] = _group(group, paths, depth + 1) if len(group) > 1 else [*group]
        label = "/".join(paths[group[0].id][: depth + 1])
        members.append(Scope(label, inner) if len(inner) > 1 else inner[0])
    return _runs(members)


def _runs(members: list[Box]) -> list[Box]:
    scopes = sum(isinstance(member, Scope) for member in members)
    if len(members) <= _MOST_MEMBERS and scopes <= _MOST_SCOPES:
        return members
    runs = (members[start : start + _RUN] for start in range(0, len(members), _RUN))
    return _runs([Scope(_span(run), run) if len(run) > 1 else run[0] for run in runs])


def _span(run: list[Box]) -> str:
    first, last = (box.name if isinstance(box, Node) else box.label for box in (run[0], run[-1]))
    return f"{first.split(' … ')[0]} … {last.split(' … ')[-1]}"


def fold(top: Scope, edges: list[Edge], most: int, reveal: Collection[int]) -> list[Box]:
    """What to draw of `top`: at most about `most` boxes, with the nodes `reveal` among them."""
    nodes: list[Box] = [*nodes_in(top)]
    if len(nodes) <= most:
        return nodes
    return _filling(_revealing(top.members, most, reveal), edges, most)


def _revealing(boxes: list[Box], most: int, reveal: Collection[int]) -> list[Box]:
    """The way to what must be seen comes first, and may take as much room again."""
    while len(boxes) <= max(most, 2 * _MOST_MEMBERS):
        scopes = (box for box in boxes if isinstance(box, Scope))
        hiding = next((s for s in scopes if any(node.id in reveal for node in nodes_in(s))), None)
        if hiding is None:
            break
        boxes = _opened(boxes, [hiding])
    return boxes


def _filling(boxes: list[Box], edges: list[Edge], most: int) -> list[Box]:
    """Open the narrowest scopes for as long as there is room."""
    while True:
        before = boxes
        folded = sorted((box for box in boxes if isinstance(box, Scope)), key=_breadth)
        # Scopes of one breadth open together, so that a model's repeated layers look alike.
        for breadth, group in itertools.groupby(folded, _breadth):
            alike = list(group)
            if len(boxes) + len(alike) * (breadth - 1) <= most:
                opened = _opened(boxes, alike)
                if _links(opened, edges) <= _EDGES_PER_BOX * most:
                    boxes = opened
        if boxes is before:
            return boxes


def _links(boxes: list[Box], edges: list[Edge]) -> int:
    holders = {node.id: index for index, box in enumerate(boxes) for node in nodes_in(box)}
    pairs = {(holders.get(edge.source), holders.get(edge.target)) for edge in edges}
    return sum(source != target for source, target in pairs)


def _breadth(scope: Scope) -> int:
    return len(scope.members)


def _opened(boxes: list[Box], scopes: list[Scope]) -> list[Box]:
    chosen = set(scopes)
    return [
        member
        for box in boxes
        for member in (box.members if isinstance(box, Scope) and box in chosen else [box])
    ]
