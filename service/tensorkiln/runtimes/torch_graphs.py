"""Walks and edits the graphs of TorchScript and of exported programs."""

from collections.abc import Iterator
from typing import Any

import torch


def nodes_of(block: Any) -> Iterator[Any]:
    """Every node of a TorchScript graph, in order. The caller may remove the one that it has."""
    for node in list(block.nodes()):
        inner = list(node.blocks())
        yield node
        for each in inner:
            yield from nodes_of(each)


def ops_of(graph: Any) -> set[str]:
    return {node.kind() for node in nodes_of(graph)}


def fx_nodes_of(module: Any) -> Iterator[Any]:
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from part.graph.nodes


def move_to(graph: Any, device: str) -> None:
    """A graph names the device that it was made on, which `map_location` leaves alone."""
    for node in nodes_of(graph):
        if node.kind() == "prim::Constant" and node.output().type().kind() == "DeviceObjType":
            node.s_("value", device)
        elif node.kind() == "aten::cuda" and device == "cpu":
            node.output().replaceAllUsesWith(node.input())
            node.destroy()


def add_brake(graph: Any) -> bool:
    """If the graph loops, give it a last input: a tensor that ends every loop by turning false.

    Nothing else can interrupt the interpreter.
    """
    loops = [node for node in nodes_of(graph) if node.kind() == "prim::Loop"]
    if loops:
        running = graph.addInput().setType(torch.TensorType.get())
    for loop in loops:
        end = next(loop.blocks()).returnNode()
        with graph.insert_point_guard(end):
            allowed = graph.insert("aten::Bool", [running])
            end.replaceInput(0, graph.insert("aten::__and__", [end.inputsAt(0), allowed]))
    return bool(loops)
