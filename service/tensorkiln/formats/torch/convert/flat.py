"""Wraps a TorchScript method to take and give plain tensors, which is all that exporters handle."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorkiln.formats.original import Unconvertible
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.runtimes.torch import TorchEngine
from tensorkiln.runtimes.torch.calls import (
    Argument,
    Route,
    leaves_of,
    name_results,
    to_array,
    to_tensor,
)
from tensorkiln.runtimes.torch.graphs import nodes_of
from tensorkiln.tensors import Tensors

_CASTS = {"INT64": "int", "FP64": "float", "BOOL": "bool"}


def flat_module(engine: TorchEngine, ports: list[Port], example: Tensors) -> Any:
    interface = engine.interface
    variables = {port.name: (f"a{index}", port) for index, port in enumerate(ports)}
    parameters = ", ".join(
        f"{variable}: {'Optional[Tensor]' if _may_be_none(port) else 'Tensor'}"
        for variable, port in variables.values()
    )
    declared = engine.model._c._get_method(interface.method).schema.arguments[1:]
    arguments = ", ".join(
        f"{each.name}={_argument(argument, variables)}"
        for each, argument in zip(declared, interface.arguments, strict=True)
        if argument.form != "default" or not each.has_default_value()
    )
    result = engine.call({name: array.copy() for name, array in example.items()})
    routes = [route for route, _ in leaves_of(result, interface.stacked)]
    by_name = dict(zip(name_results(routes), routes, strict=True))
    outputs = ", ".join(_output(result, by_name[name]) for name in interface.outputs)

    class Flat(torch.jit.ScriptModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = engine.model
            self.define(
                f"def forward(self, {parameters}):\n"
                f"    result = self.model.{interface.method}({arguments})\n"
                f"    return {outputs}\n"
            )

    module = Flat().eval()
    _drop_messages(module.forward.graph)
    return module


def _drop_messages(graph: Any) -> None:
    """Exporters leave out checks of shapes, but fail on the code that formats their messages."""
    torch._C._jit_pass_inline(graph)
    for node in nodes_of(graph):
        if node.kind() == "aten::warn":
            node.destroy()
        elif node.kind() == "prim::RaiseException":
            with graph.insert_point_guard(node):
                node.replaceInput(0, graph.insertConstant(""))
    torch._C._jit_pass_dce(graph)


def _may_be_none(port: Port) -> bool:
    return port.optional and port.default is None


def _argument(argument: Argument, variables: dict[str, tuple[str, Port]]) -> str:
    if argument.form == "default":
        return "None"
    if not argument.name:
        if argument.optional:
            raise Unconvertible("ONNX has no optional tuples, lists or dicts")
        parts = {key: _argument(part, variables) for key, part in argument.parts.items()}
        if argument.form == "dict":
            return "{" + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
        items = "".join(f"{part}, " for part in parts.values())
        return f"({items})" if argument.form == "tuple" else f"[{items}]"

    variable, port = variables[argument.name]
    if argument.form == "tensor":
        return variable
    if argument.form == "rows":
        value = f"{variable}.unbind(0)"
    elif port.shape == () and port.datatypes[0] in _CASTS:
        value = f"{_CASTS[port.datatypes[0]]}({variable})"
    else:
        raise Unconvertible(f"{port.name!r} is a string or a list, which the exporters cannot vary")
    return f"None if {variable} is None else {value}" if _may_be_none(port) else value


def _output(value: Any, route: Route) -> str:
    source = "result"
    for step in route:
        key: Any = step
        if isinstance(value, Mapping):
            key = next(own for own in value if str(own) == step)
        elif isinstance(step, str):
            key = value._fields.index(step)
        source, value = f"{source}[{key!r}]", value[key]
    if isinstance(value, torch.Tensor):
        return f"torch.view_as_real({source})" if value.is_complex() else source
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
        return f"torch.stack({source})"
    if to_array(value).dtype == object:
        raise Unconvertible("the exporters cannot give strings")
    return f"torch.tensor({source}, dtype={to_tensor(to_array(value)).dtype})"
