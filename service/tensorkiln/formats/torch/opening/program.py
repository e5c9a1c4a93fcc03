"""Programs that `torch.export` saved."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.torch import effects, inference_mode
from tensorkiln.formats.torch.convert.blockers import program_blocker
from tensorkiln.formats.torch.interface import shape_of
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.formats.torch.opening.prepared import Prepared, float_type
from tensorkiln.formats.torch.read import read
from tensorkiln.runtimes.torch.calls import (
    Argument,
    Interface,
    datatype_of,
    leaves_of,
    name_results,
    to_array,
)
from tensorkiln.runtimes.torch.graphs import fx_nodes_of
from tensorkiln.tensors import TensorSpec


def prepare_program(found: Found, context: Context) -> Prepared:
    if context.options.signature not in (None, "forward"):
        raise InvalidModel("an exported program has only `forward`; leave signature= out")
    program = read(found)
    targets = (node.target for node in fx_nodes_of(program.graph_module))
    ops = {each._schema.name for each in targets if isinstance(each, torch._ops.OpOverload)}
    effects.refuse_unsafe(ops)
    inference_mode.set_for_program(program)
    effects.refuse_program_state(program)

    nodes = {node.name: node for node in program.graph.nodes}
    specs = program.graph_signature.input_specs
    given = [nodes[spec.arg.name] for spec in specs if spec.kind.name == "USER_INPUT"]
    examples = pytree.tree_leaves(program.example_inputs)
    examples = examples if len(examples) == len(given) else [None] * len(given)
    arguments, ports = [], []
    for name, node, example in zip(_input_names(program, given), given, examples, strict=True):
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            arguments.append(Argument("tensor", name))
            ports.append(_tensor_port(name, node, example))
        elif isinstance(value, torch.SymInt):
            arguments.append(Argument("python", name))
            known = None if example is None else np.array(example, np.int64)
            ports.append(Port(name, ("INT64",), (), example=known))
        else:  # Exporting made a constant of it.
            arguments.append(Argument("default", optional=True))
    return Prepared(
        model=program,
        interface=Interface(None, arguments),
        ports=ports,
        ops=ops,
        floats=float_type(program.state_dict.values()),
        save=partial(_save, program),
        declared_results=partial(_declared_results, program),
        blocker=program_blocker(program, ops),
    )


def _input_names(program: Any, given: list[Any]) -> list[str]:
    """As in `forward`. The graph's own names are in lower case, and lose a dict's keys."""
    positional, keywords = program.call_spec.in_spec.unflatten(given)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    if len(names) < len(positional):
        return [node.name for node in given]
    wanted = {}
    for name, value in (*zip(names, positional, strict=False), *keywords.items()):
        for route, node in leaves_of(value):
            keyed = route and isinstance(route[0], str)
            wanted[node] = "_".join(map(str, route if keyed else (name, *route)))
    unique = len({*wanted.values()}) == len(given)
    return [wanted[node] if unique else node.name for node in given]


def _tensor_port(name: str, node: Any, example: Any) -> Port:
    value = node.meta["val"]
    lookups = (user for user in node.users if user.target == torch.ops.aten.embedding.default)
    return Port(
        name,
        (datatype_of(value.dtype),),
        shape_of(value),
        example=None if example is None else to_array(example),
        entries=min((int(user.args[0].meta["val"].shape[0]) for user in lookups), default=None),
    )


def _declared_results(program: Any) -> list[TensorSpec]:
    pairs = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    given = [node for spec, node in pairs if spec.kind.name == "USER_OUTPUT"]
    leaves = dict(leaves_of(program.call_spec.out_spec.unflatten(given)))
    values = (getattr(node, "meta", {}).get("val") for node in leaves.values())
    return [
        TensorSpec(name=name, datatype=datatype_of(value.dtype), shape=shape_of(value))
        if isinstance(value, torch.Tensor)
        else TensorSpec(name=name, datatype="INT64", shape=())
        for name, value in zip(name_results([*leaves]), values, strict=True)
    ]


def _save(program: Any, path: Path, extra_files: dict[str, str]) -> None:
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=extra_files)
