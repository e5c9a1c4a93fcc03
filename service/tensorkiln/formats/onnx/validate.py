"""Refuses graphs that cannot run, naming the nodes at fault.

Conflicts of type and shape are left to the runtime, which is the judge of what it can run and
names the nodes too. `onnx.checker` would refuse models that run well.
"""

from collections.abc import Set
from functools import cache

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import InvalidModel, MissingInput, UnsupportedOp
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.original import Found
from tensorkiln.formats.size import Bodies, refuse_oversized
from tensorkiln.graph.checks import Node, execution_order


def check_size(found: Found, limits: UploadLimits) -> None:
    model: onnx.ModelProto = found.parsed
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    def bodies_of(node: onnx.NodeProto) -> Bodies:
        yield from ((None, graph.node) for graph in walk.subgraphs(node))
        if (name := (node.domain, node.op_type, node.overload)) in functions:
            yield name, functions[name].node

    refuse_oversized(model.graph.node, bodies_of, limits)


def check_structure(model: onnx.ModelProto) -> None:
    """Also puts the nodes in an order that can run."""
    if not model.opset_import:
        raise InvalidModel(
            "the model does not say which opset it is written in; in ONNX text, begin with "
            '<ir_version: 10, opset_import: ["" : 21]>'
        )
    _sort(model.graph, outer=frozenset())


def _sort(graph: onnx.GraphProto, outer: Set[str]) -> None:
    given = outer | walk.given_names(graph)
    defined = {*given, *(name for node in graph.node for name in node.output)}
    for node in graph.node:
        own = {name for body in walk.subgraphs(node) for n in body.node for name in n.output}
        for body in walk.subgraphs(node):
            # A body may reuse a name of the graph around it.
            _sort(body, defined.intersection(walk.reads(node)) - own)
    nodes = [
        Node(node.name, node.op_type, walk.reads(node), [name for name in node.output if name])
        for node in graph.node
    ]
    order = execution_order(nodes, given)
    if order != sorted(order):
        walk.keep_only(graph.node, (graph.node[index] for index in order))
    for output in graph.output:
        if output.name not in defined:
            raise MissingInput(
                f"no node computes {output.name!r}, an output of {graph.name!r}", [output.name]
            )


@cache
def known_ops() -> frozenset[tuple[str, str]]:
    schemas = [*get_all_operator_schema(), *onnx.defs.get_all_schemas_with_history()]
    # The runtime has the schemas of ONNX's training ops, but nothing to run them with.
    return frozenset((op.domain, op.name) for op in schemas if "training" not in op.domain)


def callers_of_unknown_ops(model: onnx.ModelProto) -> list[str]:
    """The calls to functions that hold one. Once those are inlined, no node has their names."""
    bodies = {(each.domain, each.name): each.node for each in model.functions}

    def reaches_unknown(op: tuple[str, str], path: frozenset[tuple[str, str]]) -> bool:
        if op not in bodies:
            return op not in known_ops()
        inner = {(walk.domain_of(node), node.op_type) for node in walk.nested(bodies[op])}
        return any(reaches_unknown(each, path | {op}) for each in inner - path - {op})

    faulty = {op for op in bodies if reaches_unknown(op, frozenset())}
    return [n.name for n in walk.nested(model.graph.node) if (n.domain, n.op_type) in faulty]


def check_ops(model: onnx.ModelProto, callers: list[str]) -> None:
    known = known_ops() | {(function.domain, function.name) for function in model.functions}
    unknown = [n for n in walk.all_nodes(model) if (walk.domain_of(n), n.op_type) not in known]
    if unknown:
        named = [f"{n.name!r} uses {n.domain or 'ai.onnx'}::{n.op_type}" for n in unknown[:10]]
        raise UnsupportedOp(
            f"ONNX Runtime does not have every op of this model: node {', '.join(named)}. "
            "Export it with standard ops, or cut those nodes off with output=",
            [*(node.name for node in unknown), *callers],
        )
