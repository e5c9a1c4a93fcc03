"""One node, as the rules see it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from tensorkiln.compiler.rows.facts import Coupled, Fact, Size
from tensorkiln.formats.onnx import walk
from tensorkiln.tensors import Array

MOST_VALUES = 64


def constant_fact(tensor: onnx.TensorProto) -> Fact:
    shape = tuple(map(Size, tensor.dims))
    if np.prod(tensor.dims) > MOST_VALUES or tensor.data_location == tensor.EXTERNAL:
        return Fact(tensor.data_type, shape)
    array = onnx.numpy_helper.to_array(tensor)
    values = as_sizes(array) if array.dtype.kind in "bi" else None
    return Fact(tensor.data_type, shape, values=values, constant=tensor)


def as_sizes(numbers: Array) -> Array:
    return np.array([Size(int(each)) for each in numbers.flat], object).reshape(numbers.shape)


def numbers_of(fact: Fact) -> Array | None:
    """The tensor's values, if they are the same in every run."""
    if fact.constant is not None:
        return onnx.numpy_helper.to_array(fact.constant)
    if fact.values is None or any(size.symbols for size in fact.values.flat):
        return None
    return np.array([size.factor for size in fact.values.flat], np.int64).reshape(fact.values.shape)


@dataclass
class Step:
    node: onnx.NodeProto
    opsets: dict[str, int]
    facts: dict[str, Fact]

    @property
    def name(self) -> str:
        return walk.describe(self.node)

    @property
    def opset(self) -> int:
        return self.opsets.get(walk.domain_of(self.node), 1)

    @cached_property
    def inputs(self) -> list[Fact]:
        return [self.facts[name] for name in self.node.input if name]

    @cached_property
    def output_count(self) -> int:
        return sum(map(bool, self.node.output))

    def input(self, position: int) -> Fact | None:
        name = self.node.input[position] if position < len(self.node.input) else ""
        return self.facts[name] if name else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return walk.attribute(self.node, name, default)

    def argument(self, name: str, position: int, default: Any = None) -> Any:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if (fact := self.input(position)) is None:
            return self.attribute(name, default)
        if (numbers := numbers_of(fact)) is None:
            raise Coupled(f"computes its {name} as it runs")
        return numbers.ravel().tolist()

    def axes(self, axes: Sequence[int] | int, rank: int | None = None) -> list[int]:
        """Count negative axes from the end, by default of the first input."""
        rank = self.inputs[0].rank if rank is None else rank
        return [axis % max(rank, 1) for axis in ([axes] if isinstance(axes, int) else axes)]

    @cached_property
    def inferred(self) -> list[Fact]:
        """The outputs by ONNX's own inference, which keeps symbols but does no sums with them."""
        symbols: dict[str, Size] = {}

        def dim(size: Size) -> int | str:
            if size.symbols:
                symbols[repr(size)] = size
            return repr(size) if size.symbols else size.factor

        def size(dim: onnx.TensorShapeProto.Dimension) -> Size:
            known = Size(dim.dim_value) if dim.HasField("dim_value") else symbols.get(dim.dim_param)
            return known or Size.unknown()

        types, data = {}, {}
        for name in walk.reads(self.node):
            fact = self.facts[name]
            shape = None if fact.shape is None else [dim(each) for each in fact.shape]
            types[name] = onnx.helper.make_tensor_type_proto(fact.element_type, shape)
            if (numbers := numbers_of(fact)) is not None:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(fact.element_type)
                data[name] = onnx.numpy_helper.from_array(numbers.astype(dtype))
        found: dict[str, onnx.TypeProto] = {}
        # With no schema or no result, the shapes stay unknown, which no rule takes on trust.
        with suppress(Exception):
            schema = onnx.defs.get_schema(self.node.op_type, self.opset, walk.domain_of(self.node))
            imports = [onnx.helper.make_opsetid(*opset) for opset in self.opsets.items()]
            found = onnx.shape_inference.infer_node_outputs(
                schema, self.node, types, data, opset_imports=imports
            )
        fallback = self.inputs[0].element_type if self.inputs else 0
        return [
            Fact(
                tensor.elem_type or fallback,
                tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None,
            )
            for tensor in (
                found.get(n, onnx.TypeProto()).tensor_type for n in self.node.output if n
            )
        ]
