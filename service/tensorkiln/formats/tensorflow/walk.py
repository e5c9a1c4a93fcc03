"""Ways through a GraphDef and its functions."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorkiln.formats.reach import reachable

_PASSES_ON = re.compile(r"(Ref)?(Identity|Enter|Switch)|ReadVariableOp")


def producer(reference: str) -> str:
    """The node in `x`, `x:1`, `^x` or, within a function, `x:output:1`."""
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    return reference if ":" in reference else f"{reference}:0"


def operands(node: Any) -> list[str]:
    return [reference for reference in node.input if not reference.startswith("^")]


def describe(node: Any) -> str:
    return f"node {node.name!r} ({node.op})"


def by_name(nodes: Iterable[Any]) -> dict[str, Any]:
    return {node.name: node for node in nodes}


def functions_of(graph: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in graph.library.function}


def all_nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def callees(node: Any, functions: dict[str, Any]) -> list[str]:
    named = (f.name for value in node.attr.values() for f in (value.func, *value.list.func))
    return [name for name in (node.op, *named) if name in functions]


def source_of(reference: str, named: Mapping[str, Any]) -> str:
    """The node that a value comes from, however it was handed on."""
    name, seen = producer(reference), set()
    while (node := named.get(name)) and _PASSES_ON.fullmatch(node.op) and name not in seen:
        seen.add(name)
        name = producer(next(iter(node.input), name))
    return name


def needed_by(roots: Iterable[str], nodes: Iterable[Any]) -> list[Any]:
    """The nodes that run when `roots` are asked for, in their own order."""
    named = by_name(nodes)
    needed = reachable(
        map(producer, roots), lambda name: map(producer, named[name].input) if name in named else ()
    )
    return [node for name, node in named.items() if name in needed]


def fed(nodes: Sequence[Any], reads: Callable[[Any], Iterable[str]]) -> set[str]:
    """The names of the placeholders, and of the nodes that `reads` leads back to one."""
    readers: dict[str, list[str]] = {}
    for node in nodes:
        for reference in reads(node):
            readers.setdefault(producer(reference), []).append(node.name)
    placeholders = (node.name for node in nodes if node.op == "Placeholder")
    return reachable(placeholders, lambda name: readers.get(name, ()))


def pruned(graph: Any, roots: Iterable[str]) -> Any:
    """A copy with only the nodes and functions that `roots` need, free to run on any device."""
    kept = type(graph)(node=needed_by(roots, graph.node), versions=graph.versions)
    functions = functions_of(graph)
    waiting = list(kept.node)
    while waiting:
        node = waiting.pop()
        node.ClearField("device")
        node.attr.pop("_class", None)
        for name in callees(node, functions):
            if name in functions:
                kept.library.function.append(functions.pop(name))
                waiting += kept.library.function[-1].node_def
    return kept
