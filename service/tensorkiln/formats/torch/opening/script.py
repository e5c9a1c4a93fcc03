"""TorchScript, as an archive or as IR text."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch

from tensorkiln.errors import InputsNeeded, InvalidModel, listing
from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.torch import effects, inference_mode, validate
from tensorkiln.formats.torch.convert.blockers import script_blocker
from tensorkiln.formats.torch.interface import PYTHON_TYPES, input_names
from tensorkiln.formats.torch.interface.arguments import Layout
from tensorkiln.formats.torch.interface.clues import asserted_sizes
from tensorkiln.formats.torch.opening.prepared import Prepared, float_type
from tensorkiln.formats.torch.read import read, refusing
from tensorkiln.formats.torch.read.traced import traced_inputs
from tensorkiln.runtimes.torch.calls import Interface, Route, name_results
from tensorkiln.runtimes.torch.graphs import nodes_of, ops_of
from tensorkiln.tensors import TensorSpec


def prepare_script(found: Found, context: Context) -> Prepared:
    module, names = read(found), None
    examples = traced_inputs(found.path) if found.parsed == "script" else []
    if found.parsed == "ir":
        module, names, examples = _module_of(module)
    method = _choose_method(module, context.options.signature)
    with refusing("prepare the model"):
        inference_mode.set_for_script(module, method)
        # Checked before freezing, which computes every op that has constant operands.
        effects.refuse_unsafe(ops_of(module._c._get_method(method).graph))
        frozen = torch._C._freeze_module(module._c, [method])
    graph = frozen._get_method(method).graph
    effects.refuse_script_state(graph)

    constants = (n.output().toIValue() for n in nodes_of(graph) if n.kind() == "prim::Constant")
    floats = float_type(each for each in constants if isinstance(each, torch.Tensor))
    mentioned = [spec.name for spec in context.options.stated_inputs()] + [*context.samples]
    layout = Layout(floats, dict.fromkeys(mentioned))
    schema = module._c._get_method(method).schema
    declared = schema.arguments[1:]
    arguments = map(
        layout.add,
        names or [argument.name for argument in declared],
        declared,
        list(graph.inputs())[1:],
        examples if method == "forward" and len(examples) == len(declared) else repeat(None),
    )
    validate.check_result(schema.returns[0].type)
    return Prepared(
        model=module,
        interface=Interface(method, list(arguments)),
        ports=layout.ports,
        ops=ops_of(graph),
        floats=floats,
        save=partial(torch.jit.save, module),
        declared_results=partial(_declared_results, schema.returns[0].type, graph, floats),
        blocker=script_blocker(graph),
        asserted_sizes=asserted_sizes(graph),
    )


def _module_of(graph: Any) -> tuple[Any, list[str], list[Any]]:
    """A module that runs IR text, the names of its inputs, and an example for those with shapes."""
    inputs = list(graph.inputs())
    names = input_names(inputs)
    examples = [_example_of(value.type()) for value in inputs]
    with refusing("run the graph"):
        validate.check_ir(graph)
        torch._C._jit_pass_erase_shape_information(graph)
        if len(list(graph.outputs())) > 1:
            graph.makeMultiOutputIntoTuple()
        archive = io.BytesIO()
        torch.jit.save(torch._C._create_function_from_graph("forward", graph), archive)
        archive.seek(0)
        return torch.jit.load(archive), names, examples


def _example_of(kind: Any) -> Any:
    if kind.kind() != "TensorType" or kind.dtype() is None or kind.varyingSizes() is None:
        return None
    return torch.empty([n or 2 for n in kind.varyingSizes()], dtype=kind.dtype(), device="meta")


def _choose_method(module: Any, chosen: str | None) -> str:
    methods = module._c._method_names()
    if (chosen or "forward") not in methods:
        raise InvalidModel(
            f"the module has no method {chosen or 'forward'!r}; choose one with signature=, "
            f"among {listing(methods)}"
            if methods
            else "the module holds no method to run, only data; script or trace a model"
        )
    return chosen or "forward"


def _declared_results(kind: Any, graph: Any, floats: str) -> list[TensorSpec]:
    leaves = dict(_declared_leaves(kind, next(graph.outputs()), ()))
    return [
        TensorSpec(
            name=name,
            datatype=PYTHON_TYPES.get(leaf.kind(), floats),
            shape=() if leaf.kind() in PYTHON_TYPES else None,
        )
        for name, leaf in zip(name_results([*leaves]), leaves.values(), strict=True)
    ]


def _declared_leaves(kind: Any, value: Any, route: Route) -> Iterator[tuple[Route, Any]]:
    if kind.kind() == "TensorType" or kind.kind() in PYTHON_TYPES:
        yield route, kind
        return
    built = value is not None and value.node().kind().endswith("Construct")
    parts = list(value.node().inputs()) if built and len(value.uses()) == 1 else []
    keys: Any = range(len(parts))
    if kind.kind() == "TupleType":
        kinds = kind.containedTypes()
        keys, parts = range(len(kinds)), parts or [None] * len(kinds)
    elif kind.kind() == "DictType":
        keys, parts = [key.toIValue() for key in parts[::2]], parts[1::2]
    if not parts or None in keys:
        raise InputsNeeded(
            "no made-up input ran, and only a run shows which outputs the model has; state its "
            "inputs with input=NAME:FP32:-1x8, or upload `samples`"
        )
    for key, part in zip(keys, parts, strict=True):
        inner = kind.containedTypes()[key if kind.kind() == "TupleType" else -1]
        yield from _declared_leaves(inner, part, (*route, key))
