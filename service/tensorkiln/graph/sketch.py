"""A graph as a format describes it, by the names of its tensors, and the document made of that.

A sketch may be broken in any way: it is also how a user sees why an upload was refused.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError
from typing import Any, NamedTuple

from tensorkiln.graph.checks import stable_order
from tensorkiln.graph.document import Edge, Graph, Kind, Node
from tensorkiln.tensors import Shape

SHOWN_VALUES = 8
"""Longer lists are cut short, and larger weights show their type alone."""
_SHOWN_CHARACTERS = 200


class Type(NamedTuple):
    datatype: str | None = None
    shape: Shape | None = None


@dataclass
class Op:
    name: str
    op: str
    inputs: Sequence[str]
    """An empty name is a slot that is left out."""
    outputs: Sequence[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    bodies: dict[str, "Sketch"] = field(default_factory=dict)
    scope: str | None = None
    """A path with slashes, where the op's name does not begin with one."""


@dataclass
class Sketch:
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    """Both lead from the name that users know to the tensor."""
    ops: list[Op] = field(default_factory=list)
    weights: dict[str, Any] = field(default_factory=dict)
    """For each constant tensor, the attribute that its consumers get."""
    types: dict[str, Type] = field(default_factory=dict)


def weight(type_: Type, value: Any = None) -> dict[str, Any]:
    return type_._asdict() | ({} if value is None else {"value": plain(value)})


def plain(value: Any) -> Any:
    """A value as short JSON."""
    match value:
        case None | bool() | int():
            return value
        case float():
            return float(f"{value:.7g}") if math.isfinite(value) else str(value)
        case bytes():
            return plain(value[: _SHOWN_CHARACTERS + 1].decode(errors="replace"))
        case list() | tuple():
            more = [f"… {len(value)} in all"] if len(value) > SHOWN_VALUES else []
            return [*map(plain, value[:SHOWN_VALUES]), *more]
        case _:
            return shorten(str(value), _SHOWN_CHARACTERS)


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def assemble(sketch: Sketch) -> Graph:
    assembly = _Assembly()
    assembly.add(sketch, ChainMap(), ChainMap(), None, None)
    return assembly.graph


class _Assembly:
    def __init__(self) -> None:
        self.graph = Graph([], [])
        self._missing: dict[str, Node] = {}

    def add(
        self,
        sketch: Sketch,
        outer: ChainMap[str, Any],
        outer_types: ChainMap[str, Type],
        parent: Node | None,
        body: str | None,
    ) -> None:
        # Each tensor's origin is a node, or else the attribute that stands for a weight.
        origins = outer.new_child(dict(sketch.weights))
        types = outer_types.new_child(sketch.types)

        def place(name: str, op: str, kind: Kind) -> Node:
            node = self._node(name, op, kind)
            if parent:
                node.parent, node.body, node.step = parent.id, body, parent.step
            return node

        prefix = "Body" if parent else ""
        for name, tensor in sketch.inputs.items():
            origins[tensor] = place(name, f"{prefix}Input", "input")
        placed = []
        for step, op in enumerate(_in_order(sketch.ops)):
            node = place(op.name, op.op, "op")
            node.attributes, node.scope = dict(op.attributes), _scope_of(op)
            node.step = node.step if parent else step
            origins.update(dict.fromkeys(op.outputs, node))
            placed.append((op, node))
        # Only now, because in a cycle a tensor is read before it is written.
        for op, node in placed:
            self._connect(node, op.inputs, origins, types)
            for name, inner in op.bodies.items():
                self.add(inner, origins, types, node, name)
        for name, tensor in sketch.outputs.items():
            self._connect(place(name, f"{prefix}Output", "output"), [tensor], origins, types)

    def _connect(
        self,
        node: Node,
        inputs: Sequence[str],
        origins: Mapping[str, Any],
        types: Mapping[str, Type],
    ) -> None:
        for slot, tensor in enumerate(inputs):
            if not tensor:
                continue
            try:
                origin = origins[tensor]
            except KeyError:
                origin = self._missing.get(tensor) or self._node(tensor, "Missing", "missing")
                self._missing[tensor] = origin
            if isinstance(origin, Node):
                type_ = types.get(tensor, Type())
                self.graph.edges.append(Edge(origin.id, node.id, slot, tensor, *type_))
            else:
                key = f"{tensor}:{slot}" if tensor in node.attributes else tensor
                node.attributes[key] = origin

    def _node(self, name: str, op: str, kind: Kind) -> Node:
        self.graph.nodes.append(node := Node(len(self.graph.nodes), name, op, kind))
        return node


def _in_order(ops: list[Op]) -> list[Op]:
    made = {tensor: index for index, op in enumerate(ops) for tensor in op.outputs if tensor}
    needs = [[made[tensor] for tensor in _reads(op) if tensor in made] for op in ops]
    try:
        return [ops[index] for index in stable_order(needs)]
    except CycleError:
        return ops


def _reads(op: Op) -> Iterator[str]:
    yield from op.inputs
    for body in op.bodies.values():
        local = {*body.inputs.values(), *body.weights}.union(*(each.outputs for each in body.ops))
        used = [*body.outputs.values(), *(tensor for each in body.ops for tensor in _reads(each))]
        yield from (tensor for tensor in used if tensor not in local)


def _scope_of(op: Op) -> str:
    return (op.name.rpartition("/")[0] if op.scope is None else op.scope).strip("/")
