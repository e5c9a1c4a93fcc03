"""TensorFlow 1: state is told by the ops that apply it or, where those are gone, by its name."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tensorkiln.formats.tensorflow import walk
from tensorkiln.formats.tensorflow.interface import datatype_of, shape_of
from tensorkiln.formats.tensorflow.state.variables import Variable
from tensorkiln.training.findings import Findings, Setting, Slot
from tensorkiln.training.vocabulary import setting_kind, slot_kind

_APPLY = re.compile(r"(?:Resource)?(?:Sparse)?Apply(?:Keras|Centered)?(\w+?)(?:V2|WithAmsgrad)?")
_OPTIMIZERS = {"gradientdescent": "sgd", "momentum": "sgd"}
_NOT_SETTINGS = {"grad", "delta", "indices", "beta1_power", "beta2_power", "global_step"}
# A weight's slots are NAME, NAME_1, and so on. RMSProp's later ones depend on its options.
_SLOTS = {
    "Adam": ("m", "v"),
    "Momentum": ("momentum",),
    "RMSProp": ("ms",),
    "Adagrad": ("accum",),
    "Adadelta": ("accum", "accum_update"),
    "Ftrl": ("accum", "linear"),
}
_SLOT = re.compile(rf"(.+)/({'|'.join(_SLOTS)})(?:_(\d))?")
_COUNTER = re.compile(r"(?:.*/)?(?:(beta[12]_power)(?:_\d+)?|global_step)")
_HOLDS_VALUE = {"Const", "Variable", "VariableV2", "VarHandleOp", "Placeholder"}


def read(graph: Any, saved: Mapping[str, Variable]) -> list[Findings]:
    values = _Values(graph, saved)
    slots: dict[str, Slot] = {}
    settings: dict[str, Setting] = {}
    optimizers: set[str] = set()
    for node in graph.node:
        if match := _APPLY.fullmatch(node.op):
            optimizer = _optimizer(match[1])
            for entry in _applied(node, optimizer, values):
                optimizers.add(optimizer)
                if isinstance(entry, Slot):
                    slots.setdefault(entry.name, entry)
                else:
                    settings.setdefault(entry.name, entry)
    for name in values.names:
        match = _SLOT.fullmatch(name)
        if match and name not in slots and (weight := _weight_of(match[1], name, values)):
            optimizers.add(optimizer := _optimizer(match[2]))
            word = dict(enumerate(_SLOTS[match[2]])).get(int(match[3] or 0), "")
            slots[name] = values[name].as_slot(slot_kind(word, optimizer), weight)
    if not optimizers:
        return []
    for name in values.names:
        if match := _COUNTER.fullmatch(name):
            slots[name] = values[name].as_slot(match[1] or "step")
    return [Findings("+".join(sorted(optimizers)), [*settings.values()], [*slots.values()])]


def _optimizer(word: str) -> str:
    return _OPTIMIZERS.get(word.lower(), word.lower())


def _applied(node: Any, optimizer: str, values: "_Values") -> Iterator[Slot | Setting]:
    if (definition := op_def_registry.get(node.op)) is None or not node.input:
        return
    weight = values.source(node.input[0]).name
    for argument, tensor in zip(definition.input_arg[1:], node.input[1:], strict=False):
        # What the op can write is state.
        if argument.is_ref or argument.type == tf.resource.as_datatype_enum:
            yield values.source(tensor).as_slot(slot_kind(argument.name, optimizer), weight)
        elif argument.name not in _NOT_SETTINGS:
            word = "lr" if (optimizer, argument.name) == ("sgd", "alpha") else argument.name
            yield values.source(tensor).as_setting(setting_kind(word))
    if "use_nesterov" in node.attr and node.attr["use_nesterov"].b:
        yield Setting("use_nesterov", "nesterov", True)


def _weight_of(scoped: str, slot: str, values: "_Values") -> str | None:
    """The optimizer's own scope, if it has one, comes before the weight's name."""
    parts = scoped.split("/")
    names = ("/".join(parts[start:]) for start in range(len(parts)))
    shape = values[slot].shape
    return next((n for n in names if n in values.names and values[n].shape == shape), None)


class _Values:
    """The checkpoint's variables, and the graph's own: a frozen graph has them as constants."""

    def __init__(self, graph: Any, saved: Mapping[str, Variable]) -> None:
        self._nodes = walk.by_name(graph.node)
        self._saved = saved
        held = (node.name for node in graph.node if node.op in _HOLDS_VALUE)
        self.names = dict.fromkeys([*saved, *held])

    def source(self, tensor: str) -> Variable:
        return self[walk.source_of(tensor, self._nodes)]

    def __getitem__(self, name: str) -> Variable:
        if name in self._saved:
            return self._saved[name]
        node = self._nodes.get(name)
        if node is None or node.op not in _HOLDS_VALUE:
            return Variable(name, None, None)
        # Asking a protobuf map for a key adds it, and the graph is shared.
        attributes = dict(node.attr.items())
        if node.op == "Const":
            tensor = attributes["value"].tensor
            return Variable(name, shape_of(tensor.tensor_shape), partial(tf.make_ndarray, tensor))
        shape = shape_of(attributes["shape"].shape) if "shape" in attributes else None
        return Variable(name, shape, None, datatype_of(attributes["dtype"].type))
