"""Checks that a graph can run at all, whatever its format."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tensorkiln.errors import GraphCycle, InvalidModel, MissingInput


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]

    def __str__(self) -> str:
        return f"{self.name!r} ({self.op})"


def execution_order(nodes: Sequence[Node], given: Collection[str]) -> list[int]:
    """Indexes of the nodes in an order that can run, as close to their own as it may be.

    `given` are the tensors that exist before any node runs.
    """
    producers = _producers(nodes, given)
    for node in nodes:
        for tensor in node.inputs:
            if tensor not in producers and tensor not in given:
                raise MissingInput(
                    f"node {node} reads {tensor!r}, which is not an input, a weight or the output "
                    "of any node",
                    [node.name],
                )
    try:
        return stable_order([[producers[t] for t in n.inputs if t in producers] for n in nodes])
    except CycleError as error:
        path = [str(nodes[index]) for index in error.args[1]]
        shown = path if len(path) <= 40 else [*path[:20], "...", *path[-20:]]
        culprits = [nodes[index].name for index in error.args[1]]
        raise GraphCycle(f"the graph has a cycle: {' -> '.join(shown)}", culprits) from None


def stable_order(needs: Sequence[Sequence[int]]) -> list[int]:
    """Each index after those that it needs, and otherwise in order. Raises `CycleError`."""
    if all(other < index for index, others in enumerate(needs) for other in others):
        return list(range(len(needs)))
    sorter = TopologicalSorter(dict(enumerate(needs)))
    sorter.prepare()
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _producers(nodes: Sequence[Node], given: Collection[str]) -> dict[str, int]:
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for tensor in node.outputs:
            if tensor in producers or tensor in given:
                other = f"node {nodes[producers[tensor]]}" if tensor in producers else "the graph"
                raise InvalidModel(
                    f"both {other} and node {node} define the tensor {tensor!r}", [node.name]
                )
            producers[tensor] = index
    return producers
