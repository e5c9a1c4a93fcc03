"""Tells what each step of an optimizer did, by comparing the graphs before and after it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx

from tensorkiln.formats.onnx import walk
from tensorkiln.report import Fusion, Pass

# These vanish on their own, and so are no part of a fusion beside them.
_BYSTANDERS = {"Constant", "Dropout", "Identity"}


class _Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class _Outline(NamedTuple):
    """All that is compared, so that no model's weights need be kept."""

    nodes: list[_Node]
    tensors: set[str]
    constants: set[str]
    """What depends on weights alone is folded, not fused."""


def describe(
    model: onnx.ModelProto, steps: Iterable[tuple[str, onnx.ModelProto]], runtime: str
) -> list[Pass]:
    passes, before = [], _outline(model)
    for name, result in steps:
        after = _outline(result)
        old, new = (Counter(node.op for node in each.nodes) for each in (before, after))
        fusions = Counter(_fusions(before, after)).most_common()
        passes.append(
            Pass(
                name=f"{runtime}: {name}",
                nodes_before=old.total(),
                nodes_after=new.total(),
                removed=dict((old - new).most_common()),
                added=dict((new - old).most_common()),
                fused=[Fusion(ops=list(ops), into=op, count=n) for (ops, op), n in fusions],
            )
        )
        before = after
    return passes


def _outline(model: onnx.ModelProto) -> _Outline:
    nodes = [
        _Node(node.op_type, tuple(node.input), tuple(node.output)) for node in walk.all_nodes(model)
    ]
    tensors = {name for node in nodes for name in (*node.inputs, *node.outputs)}
    constants = walk.weight_names(model.graph) | {""}
    for node in nodes:
        if constants.issuperset(node.inputs):
            constants.update(node.outputs)
    return _Outline(nodes, tensors - {""}, constants)


def _fusions(before: _Outline, after: _Outline) -> Iterator[tuple[tuple[str, ...], str]]:
    """A node stands for all that used to lie between its results and the tensors that remain."""
    producers = {name: index for index, node in enumerate(before.nodes) for name in node.outputs}
    producers.pop("", None)
    old = set(before.nodes)
    for node in after.nodes:
        # With an input under a new name, there is no telling where the node's part began.
        fresh = (name for name in node.inputs[:1] if name not in before.tensors)
        if node in old or any(fresh):
            continue
        found: set[int] = set()
        tensors = list(node.outputs)
        while tensors:
            index = producers.get(tensors.pop())
            if index is not None and index not in found:
                found.add(index)
                inputs = before.nodes[index].inputs
                tensors += (
                    n for n in inputs if n not in after.tensors and n not in before.constants
                )
        ops = [before.nodes[index].op for index in sorted(found)]
        ops = [op for op in ops if op not in _BYSTANDERS]
        if len(ops) > 1:
            yield tuple(ops), node.op
