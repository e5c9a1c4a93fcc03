"""Turns dropout off and batch statistics to the stored ones.

`eval()` is not enough: tracing and exporting write the training flags into the graph.
"""

from typing import Any

import torch

from tensorkiln.formats.torch.walk import arguments_of
from tensorkiln.runtimes.torch import graphs

_OFF = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


def set_for_script(module: Any, method: str) -> None:
    module.eval()
    graph = module._c._get_method(method).graph
    torch._C._jit_pass_inline(graph)
    graphs.move_to(graph, "cpu")
    for node in graphs.nodes_of(graph):
        if node.kind() == "prim::Print" or _counts_batches(node):
            node.destroy()
            continue
        names = [argument.name for argument in arguments_of(node)]
        inputs = dict(zip(names, node.inputs(), strict=False))
        if "running_mean" in inputs and inputs["running_mean"].node().mustBeNone():
            continue  # With no stored statistics, those of the batch are used in either mode.
        for name in _OFF.keys() & inputs.keys():
            if inputs[name].toIValue():
                with graph.insert_point_guard(node):
                    node.replaceInput(names.index(name), graph.insertConstant(_OFF[name]))


def set_for_program(program: Any) -> None:
    for node in graphs.fx_nodes_of(program.graph_module):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        names = [argument.name for argument in node.target._schema.arguments]
        inputs = dict(zip(names, node.args, strict=False)) | node.kwargs
        if "norm" in node.target.name() and inputs.get("running_mean") is None:
            continue
        for name in _OFF.keys() & inputs.keys():
            if name in node.kwargs:
                node.update_kwarg(name, _OFF[name])
            else:
                node.update_arg(names.index(name), _OFF[name])
            node.graph.owning_module.recompile()


def _counts_batches(node: Any) -> bool:
    if node.kind() != "aten::add_" or node.output().uses():
        return False
    source = node.inputsAt(0).node()
    return bool(source.kind() == "prim::GetAttr" and source.s("name") == "num_batches_tracked")
