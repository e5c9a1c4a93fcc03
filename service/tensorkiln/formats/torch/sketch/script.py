"""Sketches TorchScript as its `aten::` calls, with every submodule written out in place."""

import re
from contextlib import suppress
from typing import Any

import torch

from tensorkiln.formats.original import Context, Found
from tensorkiln.formats.torch.interface import PYTHON_TYPES, input_names, shape_of, type_name
from tensorkiln.formats.torch.read import read
from tensorkiln.graph.sketch import SHOWN_VALUES, Op, Sketch, Type, plain, weight
from tensorkiln.tensors import FREE

_PACKING = ("prim::ListConstruct", "prim::TupleConstruct")
_BODIES = {"prim::If": ("then", "else"), "prim::Loop": ("body",)}


def sketch_script(found: Found, context: Context) -> Sketch:
    graph, module = graph_of(found, context)
    return _Reader(graph, module).sketch()


def type_of(tensor: Any) -> Type:
    return Type(type_name(tensor.dtype), shape_of(tensor))


def weight_of(tensor: Any) -> dict[str, Any]:
    value = None
    if tensor.numel() <= SHOWN_VALUES:
        # Quantized and sparse tensors give no list.
        with suppress(RuntimeError):
            value = tensor.tolist()
    return weight(type_of(tensor), value)


def graph_of(found: Found, context: Context) -> tuple[Any, Any]:
    model = read(found)
    if found.parsed == "ir":
        return model, None
    methods, wanted = model._c._method_names(), context.options.signature or "forward"
    return model._c._get_method(wanted if wanted in methods else methods[0]).inlined_graph, model


class _Reader:
    def __init__(self, graph: Any, module: Any) -> None:
        self._graph = graph
        self._arguments = list(graph.inputs())
        # What is known before any call, by value: its path in the module, if any, and itself.
        self._constants: dict[str, tuple[str, Any]] = {}
        if module is not None:
            self._constants[self._arguments.pop(0).debugName()] = ("", module._c)

    def sketch(self) -> Sketch:
        sketch = self._block(self._graph)
        values = (value.debugName() for value in self._arguments)
        sketch.inputs = dict(zip(input_names(self._arguments), values, strict=True))
        results = list(self._graph.outputs())
        keys: list[Any] = []
        last = results[0].node() if len(results) == 1 else None
        if last and last.kind() in ("prim::TupleConstruct", "prim::DictConstruct"):
            results = list(last.inputs())
            if last.kind() == "prim::DictConstruct":
                keys, results = [key.toIValue() for key in results[::2]], results[1::2]
            sketch.ops = [op for op in sketch.ops if op.outputs != [last.output().debugName()]]
        sketch.outputs = {
            str(keys[index] if keys and keys[index] else f"output_{index}"): value.debugName()
            for index, value in enumerate(results)
        }
        return sketch

    def _block(self, block: Any) -> Sketch:
        inputs, outputs = list(block.inputs()), [value.debugName() for value in block.outputs()]
        sketch = Sketch({v.debugName(): v.debugName() for v in inputs}, {n: n for n in outputs})
        sketch.types = {value.debugName(): _type(value) for value in inputs}
        for node in block.nodes():
            sketch.types |= {value.debugName(): _type(value) for value in node.outputs()}
            if constant := self._constant(node):
                name = node.output().debugName()
                self._constants[name], sketch.weights[name] = constant, _attribute(constant[1])
            else:
                sketch.ops.append(self._op(node))
        return sketch

    def _constant(self, node: Any) -> tuple[str, Any] | None:
        kind, inputs = node.kind(), [self._constants.get(v.debugName()) for v in node.inputs()]
        if kind == "prim::Constant":
            return "", node.output().toIValue()
        known = [each for each in inputs if each]
        if len(known) < len(inputs):
            return None
        if kind == "prim::GetAttr":
            (path, owner), name = known[0], node.s("name")
            return f"{path}.{name}".lstrip("."), getattr(owner, name, None)
        # In a schema, `!` marks an argument that the op writes into.
        if kind in _PACKING and not any("!" in use.user.schema() for use in node.output().uses()):
            return "", [value for _, value in known]
        return None

    def _op(self, node: Any) -> Op:
        kind, outputs = node.kind(), [value.debugName() for value in node.outputs()]
        # The hierarchy reads like `.encoder(Encoder).0(Linear)`.
        scope = "/".join(re.findall(r"([^.()]+)\([^)]*\)", node.getModuleHierarchy()))
        name = f"{scope}/{next(iter(outputs), kind)}".lstrip("/")
        op = Op(name, kind, [], outputs)
        schema = node.schema()
        arguments = torch._C.parse_schema(schema).arguments if "::" in schema else []
        inputs = []
        for slot, value in enumerate(node.inputs()):
            constant = self._constants.get(value.debugName())
            inputs.append("" if constant else value.debugName())
            if constant and constant[1] is not None:
                path, content = constant
                argument = arguments[slot].name if slot < len(arguments) else f"argument {slot}"
                key = path if path and isinstance(content, torch.Tensor) else argument
                op.attributes[key] = _attribute(content)
        op.inputs = inputs
        blocks = list(node.blocks())
        labels = _BODIES.get(kind) or map(str, range(len(blocks)))
        op.bodies = {label: self._block(each) for label, each in zip(labels, blocks, strict=True)}
        return op


def _attribute(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return weight_of(value)
    if isinstance(value, list | tuple):
        parts = (list(part.shape) if isinstance(part, torch.Tensor) else part for part in value)
        return plain(list(parts))
    # The text of an object holds its address.
    return "object" if isinstance(value, torch.ScriptObject) else plain(value)


def _type(value: Any) -> Type:
    type_ = value.type()
    if type_.kind() in PYTHON_TYPES:
        return Type(PYTHON_TYPES[type_.kind()], ())
    if type_.kind() != "TensorType":
        return Type(str(type_))
    sizes = type_.varyingSizes()
    shape = None if sizes is None else tuple(FREE if size is None else size for size in sizes)
    return Type(type_.dtype() and type_name(type_.dtype()), shape)
