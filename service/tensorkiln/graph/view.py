"""What a client asks to see of a graph."""

from typing import Literal, TypeAlias

import msgspec

from tensorkiln.errors import NotFound
from tensorkiln.graph.document import Graph, Stage
from tensorkiln.graph.dot import to_dot
from tensorkiln.graph.folding import Scope, fold, nodes_in, scopes_of

Format: TypeAlias = Literal["json", "dot", "svg", "png", "pdf"]

# Unless the client says otherwise, a picture of more nodes than the first is folded to the second.
_WHOLE, _OVERVIEW = 250, 120


class View(msgspec.Struct, frozen=True):
    stage: Stage
    format: Format
    first: int
    last: int | None
    names: bool
    scope: int
    reveal: int | None
    boxes: int | None

    @property
    def is_stored(self) -> bool:
        """The whole graph as JSON, which takes no work."""
        return self.format == "json" and not self.first and self.last is None and not self.scope

    def part(self, graph: Graph) -> Graph:
        graph = graph.window(self.first, self.last)
        if self.scope:
            graph = graph.part({node.id for node in nodes_in(self._top(graph))})
        return graph

    def dot(self, graph: Graph) -> str:
        graph = graph.window(self.first, self.last)
        top = self._top(graph)
        count = len(list(nodes_in(top)))
        most = self.boxes or (count if self.format == "dot" or count <= _WHOLE else _OVERVIEW)
        culprits = {node.id for node in graph.nodes if node.culprit}
        boxes = fold(top, graph.edges, most, culprits if self.reveal is None else {self.reveal})
        return to_dot(self.stage.title(), graph, boxes, names=self.names)

    def _top(self, graph: Graph) -> Scope:
        scopes = scopes_of(graph)
        if self.scope >= len(scopes):
            raise NotFound(
                f"this graph has no scope {self.scope}; take the number from the id of a folded "
                "box, drawn with the same stage, first and last"
            )
        return scopes[self.scope]
