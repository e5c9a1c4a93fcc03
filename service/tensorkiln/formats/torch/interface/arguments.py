"""Lays the arguments of a TorchScript method out as named tensors."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from tensorkiln.errors import InputsNeeded, UnsupportedOp
from tensorkiln.formats import refusals
from tensorkiln.formats.torch.interface import PYTHON_TYPES, clues
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.runtimes.torch.calls import Argument, datatype_of
from tensorkiln.tensors import FREE


class Layout:
    def __init__(self, floats: str, mentioned: Collection[str]) -> None:
        """`mentioned` are the names in `input=` and `samples`."""
        self.ports: list[Port] = []
        self._floats = floats
        self._mentioned = mentioned

    def add(self, name: str, declared: Any, value: Any, example: Any) -> Argument:
        """`declared` is the argument in the schema, and `value` in the frozen graph."""
        kind, known = declared.type, len(self.ports)
        optional = declared.has_default_value() or kind.kind() == "OptionalType"
        try:
            argument = self._describe(name, kind, [value], example)
        except (InputsNeeded, UnsupportedOp):
            if not optional:
                raise
            del self.ports[known:]
            return Argument("default", optional=True)
        self.ports[known:] = (
            replace(port, optional=optional, default=declared.default_value)
            for port in self.ports[known:]
        )
        return Argument(argument.form, argument.name, argument.parts, optional)

    def _describe(self, name: str, kind: Any, values: list[Any], example: Any) -> Argument:
        inner = [] if kind.kind() == "ClassType" else kind.containedTypes()
        match kind.kind():
            case "OptionalType":
                return self._describe(name, inner[0], values, example)
            case "TensorType":
                return self._leaf("tensor", self._tensor(name, values, example))
            case scalar if scalar in PYTHON_TYPES:
                compared = clues.compared_with(values) if scalar == "IntType" else ()
                return self._leaf(
                    "python", Port(name, (PYTHON_TYPES[scalar],), (), values=compared)
                )
            case "ListType" if inner[0].kind() in PYTHON_TYPES:
                return self._leaf("python", Port(name, (PYTHON_TYPES[inner[0].kind()],), (FREE,)))
            case "TupleType":
                return self._group("tuple", name, dict(enumerate(inner)), values, example)
            case "ListType" if length := self._length(name, values, example):
                kinds = dict.fromkeys(range(length), inner[0])
                return self._group("list", name, kinds, values, example)
            case "ListType" if inner[0].kind() == "TensorType":
                return self._leaf("rows", self._tensor(name, values, None))
            case "DictType" if inner[0].kind() == "StringType":
                keys = example or clues.parts_of(values) or self._unclaimed(values)
                if not keys:
                    raise InputsNeeded(
                        f"the model does not say which keys its argument {name!r} has; name each "
                        "with input=KEY:FP32:-1x8, or upload `samples`"
                    )
                return self._group("dict", name, dict.fromkeys(keys, inner[1]), values, example)
        remedy = "export a method that takes tensors, numbers or strings"
        raise refusals.cannot_carry(f"the argument {name!r}", kind.annotation_str, remedy)

    def _leaf(self, form: Any, port: Port) -> Argument:
        if any(port.name == other.name for other in self.ports):
            raise UnsupportedOp(f"two inputs would be named {port.name!r}; rename one of them")
        self.ports.append(port)
        return Argument(form, port.name)

    def _tensor(self, name: str, values: list[Any], example: Any) -> Port:
        port = clues.tensor_port(name, values, self._floats)
        if not isinstance(example, torch.Tensor):
            return port
        datatype = datatype_of(example.dtype)
        array = port.fill(tuple(example.shape), datatype)
        shape = (FREE,) * array.ndim
        return replace(port, datatypes=(datatype,), shape=shape, example=array, traced=True)

    def _group(
        self, form: Any, name: str, kinds: dict[Any, Any], values: list[Any], example: Any
    ) -> Argument:
        inner = clues.parts_of(values)
        parts = {
            str(key): self._describe(
                key if form == "dict" else f"{name}_{key}",
                kind,
                inner.get(key, []),
                example[key] if example else None,
            )
            for key, kind in kinds.items()
        }
        return Argument(form, parts=parts)

    def _length(self, name: str, values: list[Any], example: Any) -> int:
        """Of a list, or 0 if the model takes any number of items."""
        named = 0
        while f"{name}_{named}" in self._mentioned:
            named += 1
        users = {use.user.kind() for value in values for use in value.uses()}
        indexes = [int(index) for index in clues.parts_of(values)]
        by_index = users <= {"aten::__getitem__", "prim::ListUnpack"} and indexes
        return len(example or ()) or named or (max(indexes) + 1 if by_index else 0)

    def _unclaimed(self, values: list[Any]) -> list[str]:
        blocks = (value.node().owningBlock() for value in values)
        arguments = {each.debugName().split(".")[0] for block in blocks for each in block.inputs()}
        return [name for name in self._mentioned if name not in arguments]
