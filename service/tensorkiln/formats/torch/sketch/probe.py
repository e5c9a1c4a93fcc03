"""TorchScript records no types or shapes, so a copy of it is made to tell them as it runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.torch.interface import type_name
from tensorkiln.formats.torch.sketch.script import graph_of
from tensorkiln.formats.torch.walk import is_tensor
from tensorkiln.graph.sketch import Type
from tensorkiln.tensors import FREE, Tensors

# What TorchScript's numbers for dtypes stand for.
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex32, torch.complex64),
    *(torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
)


def watch(
    found: Found, context: Context, engine: Any, runs: Sequence[Tensors]
) -> Iterator[tuple[str, Type]]:
    """Each tensor as it was in each run. `engine` serves the model, and knows how to call it."""
    graph, module = graph_of(found, context)
    probes = _Probes(graph)
    function = torch._C._create_function_from_graph("probe", graph)
    for inputs in runs:
        arguments = engine.arguments({name: array.copy() for name, array in inputs.items()})
        with torch.no_grad(), torch.jit.optimized_execution(False):
            notes = (
                function(*arguments) if module is None else function(module.eval()._c, *arguments)
            )
        for number, (*sizes, dtype) in notes.items():
            name, looped = probes.values[number]
            datatype = type_name(_DTYPES[dtype]) if dtype < len(_DTYPES) else None
            # Only a loop's last turn is noted, and its others may have had other sizes.
            yield name, Type(datatype, tuple(FREE if looped else size for size in sizes))


class _Probes:
    """Makes a graph return, by the number of each tensor, its sizes followed by its dtype."""

    def __init__(self, graph: Any) -> None:
        self.values: list[tuple[str, bool]] = []
        self._graph = graph
        # A branch that is cut short leaves results that must not be looked at.
        self._has_holes = bool(graph.findAllNodes("prim::Uninitialized"))
        self._notes = graph.create("prim::DictConstruct").output()
        self._notes.setType(torch.DictType(torch.IntType.get(), torch.ListType.ofInts()))
        self._add_to(graph.block(), looped=False)
        graph.prependNode(self._notes.node())
        for _ in list(graph.outputs()):
            graph.eraseOutput(0)
        graph.registerOutput(self._notes)

    def _add_to(self, block: Any, *, looped: bool) -> None:
        nodes = [*block.nodes(), block.returnNode()]
        made = [] if looped and self._has_holes else list(block.inputs())
        for node in nodes:
            with self._graph.insert_point_guard(node):
                for value in made:
                    if is_tensor(value):
                        self._note(value, looped)
            inner = list(node.blocks())
            for each in inner:
                self._add_to(each, looped=looped or node.kind() == "prim::Loop")
            unsafe = node.kind() == "prim::Uninitialized" or (inner and self._has_holes)
            made = [] if unsafe else list(node.outputs())

    def _note(self, value: Any, looped: bool) -> None:
        insert = self._graph.insert
        note = insert("aten::size", [value])
        insert("aten::append", [note, insert("prim::dtype", [value])])
        insert("aten::_set_item", [self._notes, self._graph.insertConstant(len(self.values)), note])
        self.values.append((value.debugName(), looped))
