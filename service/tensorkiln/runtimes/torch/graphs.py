"""Walks and edits the graphs of TorchScript and of exported programs."""

from collections.abc import Iterator
from typing import Any

import torch

_RECURRENT = ("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu")
_RECURRENT_CHECK = """
def check(x: Tensor, states: List[Tensor], weights: List[Tensor], layers: int, both_ways: bool,
          batch_first: bool):
    if x.dim() != 3 or x.size(2) != weights[0].size(1):
        raise ValueError("a recurrent layer {} wide got {}".format(weights[0].size(1), x.size()))
    widths = [weights[1].size(1), weights[1].size(0) // 4]
    for index, state in enumerate(states):
        wanted = [layers * (2 if both_ways else 1), x.size(0 if batch_first else 1), widths[index]]
        if state.size() != wanted:
            raise ValueError("a recurrent state must be {}, not {}".format(wanted, state.size()))
"""
STOPPED = "a loop ran for too long"
# A short loop is never stopped, however slow a busy machine makes it.
_LOOP_CHECK = f"""
def check(turn: int, running: Tensor):
    if turn > 256 and not bool(running):
        raise ValueError("{STOPPED}")
"""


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


def check_recurrent_layers(graph: Any) -> None:
    """Put back the checks that tracing drops. Without them, these ops read past their inputs."""
    for node in nodes_of(graph):
        if node.kind() in _RECURRENT and node.inputsAt(3).type().kind() == "BoolType":
            x, state, weights, _, layers, _, _, both_ways, batch_first = node.inputs()
            check = torch.jit.CompilationUnit(_RECURRENT_CHECK).check
            with graph.insert_point_guard(node):
                if state.type().kind() == "TensorType":
                    state = graph.insertNode(graph.create("prim::ListConstruct", [state])).output()
                    state.setType(torch.ListType.ofTensors())
                graph.insertGraph(check.graph, [x, state, weights, layers, both_ways, batch_first])


def add_brake(graph: Any) -> bool:
    """If the graph loops, give it a last input: a tensor that stops the run by turning false.

    Nothing else can interrupt the interpreter.
    """
    loops = [node for node in nodes_of(graph) if node.kind() == "prim::Loop"]
    if loops:
        running = graph.addInput().setType(torch.TensorType.get())
    for loop in loops:
        body, check = next(loop.blocks()), torch.jit.CompilationUnit(_LOOP_CHECK).check
        with graph.insert_point_guard(body.returnNode()):
            graph.insertGraph(check.graph, [next(body.inputs()), running])
    return bool(loops)
