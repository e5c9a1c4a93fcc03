"""Refuses scripts that are too large, or that cannot be served."""

from typing import Any

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import InvalidModel, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.original import Found
from tensorkiln.formats.size import Bodies, refuse_oversized
from tensorkiln.formats.torch.read import read
from tensorkiln.runtimes.torch.graphs import nodes_of


def check_size(found: Found, limits: UploadLimits) -> None:
    """Archives are held by the limits on time and memory instead."""

    def bodies_of(node: Any) -> Bodies:
        return ((None, block.nodes()) for block in node.blocks())

    if found.parsed == "ir":
        graph = read(found)
        refuse_oversized(graph.nodes(), bodies_of, limits)


def check_ir(graph: Any) -> None:
    if not list(graph.outputs()):
        raise InvalidModel("the graph returns nothing; end it with `return (%name)`")
    for node in nodes_of(graph):
        if node.kind().partition("::")[0] != "prim" and node.schema() == "(no schema)":
            operands = ", ".join(str(value.type()) for value in node.inputs())
            raise UnsupportedOp(f"PyTorch has no op {node.kind()}({operands})")


def check_result(kind: Any) -> None:
    if kind.kind() in ("ClassType", "InterfaceType", "DeviceObjType", "FutureType"):
        remedy = "export a method that returns tensors, numbers or strings"
        raise refusals.cannot_carry("a result", kind.annotation_str, remedy)
    for inner in kind.containedTypes():
        check_result(inner)
