"""Writes boxes and the edges between them in Graphviz's language.

Text from the model appears in labels only, and gets there only through `_text`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from tensorkiln.graph.document import Edge, Graph, Node
from tensorkiln.graph.folding import Box, Scope, nodes_in
from tensorkiln.graph.sketch import shorten

_Body: TypeAlias = tuple[int | None, str | None]

_SHOWN_ATTRIBUTES = 6
_FILLS = {"op": "#ffffff", "input": "#dcf3e3", "output": "#dde9fb", "scope": "#f1edfa"}
_ALARM = 'fillcolor="#fde3e1", color="#c62828", penwidth=2'
_STYLE = (
    'graph [fontname="Helvetica", fontsize=10, fontcolor="#596273", ranksep=0.25, nodesep=0.3]',
    # These bound the searches that make a layout prettier, which else grow without limit.
    "graph [nslimit=4, nslimit1=4, mclimit=0.5]",
    'node [fontname="Helvetica", fontsize=11, style="filled,rounded", color="#8791a3", height=0.3]',
    'edge [fontname="Helvetica", fontsize=9, fontcolor="#596273", color="#8791a3", arrowsize=0.6]',
)


def to_dot(title: str, graph: Graph, boxes: list[Box], *, names: bool) -> str:
    holders = {node.id: _id(box) for box in boxes for node in nodes_in(box)}
    edges = [edge for edge in graph.edges if edge.source in holders and edge.target in holders]
    # The commonest type is said once, so that the others stand out.
    datatypes = Counter(edge.datatype for edge in edges if edge.datatype)
    usual = max(datatypes, key=datatypes.__getitem__, default=None)
    legend = [f'graph [label="Tensors are {_text(usual)} unless marked"]'] if usual else []
    bodies: dict[_Body, list[Box]] = defaultdict(list)
    for box in boxes:
        bodies[_body_of(box)].append(box)
    lines = [
        *_STYLE,
        *legend,
        *_boxes(bodies, names),
        *_edges(edges, holders, usual, names),
        *_returns(graph, holders),
    ]
    return "".join([f"digraph {title} {{\n", *(f"  {line};\n" for line in lines), "}\n"])


def _id(box: Box) -> str:
    return f"{'n' if isinstance(box, Node) else 's'}{box.id}"


def _body_of(box: Box) -> _Body:
    """A folded scope lies where its outermost node does."""
    node = min(nodes_in(box), key=lambda each: each.id)
    return node.parent, node.body


def _boxes(bodies: dict[_Body, list[Box]], names: bool) -> Iterator[str]:
    drawn = {box.id for boxes in bodies.values() for box in boxes if isinstance(box, Node)}
    owned: dict[int | None, list[_Body]] = defaultdict(list)
    for body in bodies:
        owned[body[0] if body[0] in drawn else None].append(body)

    def statements(body: _Body) -> Iterator[str]:
        for box in bodies[body]:
            if isinstance(box, Scope):
                yield _scope(box)
                continue
            yield _node(box, names)
            for number, inner in enumerate(owned[box.id]):
                yield (
                    f'subgraph cluster_{box.id}_{number} {{ id="body-{box.id}-{number}"; '
                    f'class="body"; label="{_text(f"{box.op}: {inner[1]}")}"; labeljust=l; '
                    f'style="rounded,dashed"; color="#8791a3";\n    '
                    + ";\n    ".join(statements(inner))
                    + " }"
                )

    for body in owned[None]:
        yield from statements(body)


def _node(node: Node, names: bool) -> str:
    heading = [node.op]
    if names or node.culprit or node.kind != "op":
        heading.append(node.name)
    if node.provider:
        heading.append(f"on {node.provider.removesuffix('ExecutionProvider')}")
    weights = [_weight(k, v, names) for k, v in node.attributes.items() if isinstance(v, dict)]
    settings = {key: value for key, value in node.attributes.items() if not isinstance(value, dict)}
    # What is switched off or left at one says least.
    telling = sorted(settings, key=lambda key: key == "domain" or _is_dull(settings[key]))
    details = [*weights[:3], *(f"{key} = {settings[key]}" for key in telling), *weights[3:]]
    if len(details) > _SHOWN_ATTRIBUTES:
        details[_SHOWN_ATTRIBUTES - 1 :] = [f"and {len(details) - _SHOWN_ATTRIBUTES + 1} more"]
    return _record(node, f"node-{node.id}", node.kind, node.culprit, heading, details)


def _is_dull(value: Any) -> bool:
    return all(map(_is_dull, value)) if isinstance(value, list) else value in (0, 1, "", None)


def _weight(name: str, value: dict[str, Any], names: bool) -> str:
    shape = "\N{MULTIPLICATION SIGN}".join(map(str, value["shape"] or ()))
    what = value.get("value", f"{value['datatype'] or ''} {shape}")
    return (
        f"{shorten(name, 28)}: {what}"
        if names
        else f"{'constant' if 'value' in value else 'weight'} {what}"
    )


def _scope(scope: Scope) -> str:
    nodes = list(nodes_in(scope))
    commonest = Counter(node.op for node in nodes).most_common(3)
    details = [f"{len(nodes)} nodes", ", ".join(f"{count} {op}" for op, count in commonest)]
    culprit = any(node.culprit for node in nodes)
    return _record(scope, f"scope-{scope.id}", "scope", culprit, [scope.label], details)


def _record(
    box: Box, id_: str, kind: str, culprit: bool, heading: list[str], details: list[str]
) -> str:
    fields = [r"\n".join(map(_text, heading))]
    fields += ["".join(rf"{_text(line)}\l" for line in details)] if details else []
    paint = _ALARM if culprit or kind == "missing" else f'fillcolor="{_FILLS[kind]}"'
    classes = f"{kind} culprit" if culprit else kind
    label = "{" + "|".join(fields) + "}"
    return f'{_id(box)} [shape=record, label="{label}", id="{id_}", class="{classes}", {paint}]'


def _edges(
    edges: list[Edge], holders: dict[int, str], usual: str | None, names: bool
) -> Iterator[str]:
    bundles: dict[tuple[str, str, int | None], list[Edge]] = defaultdict(list)
    for edge in edges:
        source, target = holders[edge.source], holders[edge.target]
        if source[0] == target[0] == "n":
            bundles[source, target, edge.slot].append(edge)
        elif source != target:
            bundles[source, target, None].append(edge)
    for (source, target, slot), bundle in bundles.items():
        tensors = {edge.tensor for edge in bundle}
        lines = [f"{len(tensors)} tensors"] if len(tensors) > 1 else _label(bundle[0], usual, names)
        label = r"\n".join(map(_text, lines))
        id_ = f"edge-{source}-{target}" + ("" if slot is None else f"-{slot}")
        yield f'{source} -> {target} [label="{label}", id="{id_}"]'


def _label(edge: Edge, usual: str | None, names: bool) -> list[str]:
    datatype = "" if edge.datatype == usual else edge.datatype or "?"
    shape = "" if edge.shape is None else str(list(edge.shape))
    return [line for line in (edge.tensor if names else "", f"{datatype} {shape}".strip()) if line]


def _returns(graph: Graph, holders: dict[int, str]) -> Iterator[str]:
    """Ties each body to its op."""
    ends = (node for node in graph.nodes if node.kind == "output" and node.id in holders)
    pairs = ((holders[end.id], holders[end.parent]) for end in ends if end.parent in holders)
    for source, target in dict.fromkeys(pairs):
        if source != target:
            yield f'{source} -> {target} [style=dashed, class="return"]'


def _text(text: str) -> str:
    printable = "".join(
        c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in shorten(text, 56)
    )
    # Graphviz reads entities in every label, and braces, bars and angles in those of records.
    return re.sub(r'[\\"{}|<>]', r"\\\g<0>", printable.replace("&", "&amp;"))
