"""Sketches a `torch.export` program, which records the type and shape of every tensor."""

import operator
from typing import Any

import torch
from torch.utils import _pytree

from tensorkiln.formats.original import Found
from tensorkiln.formats.torch.read import read
from tensorkiln.formats.torch.sketch.script import type_of, weight_of
from tensorkiln.graph.sketch import Op, Sketch, Type, plain


def sketch_program(found: Found) -> Sketch:
    program = read(found)
    signature, stored = program.graph_signature, program.state_dict | program.constants
    lifted = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
    sketch = _sketch(program.graph_module, lifted)
    for name, target in lifted.items():
        del sketch.inputs[name]
        value = stored.get(target)
        sketch.weights[target] = weight_of(value) if isinstance(value, torch.Tensor) else "object"
    results = program.call_spec.out_spec.unflatten(signature.user_outputs)
    sketch.outputs = {
        str(getattr(route[-1] if route else None, "key", f"output_{index}")): tensor
        for index, (route, tensor) in enumerate(_pytree.tree_flatten_with_path(results)[0])
        if isinstance(tensor, str)
    }
    return sketch


def _sketch(module: Any, renamed: dict[str, str]) -> Sketch:
    sketch, ops = Sketch(), dict[str, Op]()

    def tensors_in(value: Any) -> list[str]:
        nodes = (each for each in _pytree.tree_leaves(value) if isinstance(each, torch.fx.Node))
        return [renamed.get(node.name, node.name) for node in nodes]

    for node in module.graph.nodes:
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            sketch.types[node.name] = type_of(example)
        elif isinstance(example, int | torch.SymInt):
            sketch.types[node.name] = Type("INT64", ())
        if node.op == "placeholder":
            sketch.inputs[node.name] = node.name
        elif node.op == "output":
            sketch.outputs = {name: name for name in tensors_in(node.args)}
        elif node.target is operator.getitem and node.args[0].name in ops:
            source = ops[node.args[0].name]
            source.outputs = [*source.outputs, node.name]
        elif node.op != "get_attr":
            ops[node.name] = op = _op(node)
            for key, value in _arguments(node).items():
                if isinstance(value, torch.fx.Node) and value.op == "get_attr":
                    op.bodies[value.target] = _sketch(getattr(module, value.target), {})
                elif tensors := tensors_in(value):
                    op.inputs = [*op.inputs, *tensors]
                elif value is not None:
                    op.attributes[key] = plain(value)
    sketch.ops = list(ops.values())
    return sketch


def _op(node: Any) -> Op:
    target = node.target
    kind = target._schema.name if hasattr(target, "_schema") else target.__name__
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    scope = modules[-1].replace(".", "/") if modules else ""
    return Op(node.name, kind, [], [node.name], scope=scope)


def _arguments(node: Any) -> dict[str, Any]:
    schema = getattr(node.target, "_schema", None)
    names = [each.name for each in schema.arguments] if schema else []
    names += [f"argument {index}" for index in range(len(names), len(node.args))]
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
