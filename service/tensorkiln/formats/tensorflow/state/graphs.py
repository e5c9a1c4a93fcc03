"""TensorFlow 1: state is told by the ops that apply it or, where those are gone, by its name."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tensorkiln.formats.tensorflow.state.variables import Variable
from tensorkiln.tensors import DATATYPES
from tensorkiln.training.document import UNKNOWN
from tensorkiln.training.findings import Findings, Setting, Slot, setting_kind

_APPLY = re.compile(r"(?:Resource)?(?:Sparse)?Apply(?:Keras|Centered)?(\w+?)(?:V2|WithAmsgrad)?")
_OPTIMIZERS = {"gradientdescent": "sgd", "momentum": "sgd"}
# By the names that the ops give their arguments. Adagrad's `accum` differs from SGD's.
_ARGUMENTS = {
    "m": "first_moment",
    "v": "second_moment",
    "vhat": "max_second_moment",
    "ms": "second_moment",
    "mg": "first_moment",
    "mom": "momentum",
    "linear": "linear",
    "accum": "sum_of_squares",
    "accum_update": "squared_updates",
    "gradient_accumulator": UNKNOWN,
    "gradient_squared_accumulator": "sum_of_squares",
}
_EXCEPTIONS = {
    ("sgd", "accum"): "momentum",
    ("adadelta", "accum"): "second_moment",
    ("adamax", "v"): "infinity_norm",
    ("addsign", "m"): "momentum",
    ("powersign", "m"): "momentum",
}
_NOT_SETTINGS = {"var", "grad", "delta", "indices", "beta1_power", "beta2_power", "global_step"}
# A weight's slots are NAME, NAME_1, and so on. RMSProp's later ones depend on its options.
_SLOTS = {
    "Adam": ("first_moment", "second_moment"),
    "Momentum": ("momentum",),
    "RMSProp": ("second_moment",),
    "Adagrad": ("sum_of_squares",),
    "Adadelta": ("second_moment", "squared_updates"),
    "Ftrl": ("sum_of_squares", "linear"),
}
_SLOT = re.compile(rf"(.+)/({'|'.join(_SLOTS)})(?:_(\d))?")
_COUNTER = re.compile(r"(?:.*/)?(?:(beta[12]_power)(?:_\d+)?|global_step)")
_PASSES_VALUE = {"Identity", "ReadVariableOp", "Enter", "RefEnter", "Switch", "RefSwitch"}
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
            optimizers.add(_optimizer(match[2]))
            kind = dict(enumerate(_SLOTS[match[2]])).get(int(match[3] or 0), UNKNOWN)
            slots[name] = values[name].as_slot(kind, weight)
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
    for argument, tensor in zip(definition.input_arg, node.input, strict=False):
        if kind := _EXCEPTIONS.get((optimizer, argument.name), _ARGUMENTS.get(argument.name)):
            yield values.source(tensor).as_slot(kind, weight)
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
        self._nodes = {node.name: node for node in graph.node}
        self._saved = saved
        held = (node.name for node in graph.node if node.op in _HOLDS_VALUE)
        self.names = dict.fromkeys([*saved, *held])

    def source(self, tensor: str) -> Variable:
        name, seen = tensor.partition(":")[0], set()
        while (node := self._nodes.get(name)) and node.op in _PASSES_VALUE and name not in seen:
            seen.add(name)
            name = next(iter(node.input), name).partition(":")[0]
        return self[name]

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
            return Variable(name, _shape(tensor.tensor_shape), partial(tf.make_ndarray, tensor))
        dtype = tf.as_dtype(attributes["dtype"].type).as_numpy_dtype
        datatype = next((each for known, each in DATATYPES.items() if known == dtype), None)
        shape = _shape(attributes["shape"].shape) if "shape" in attributes else None
        return Variable(name, shape, None, datatype)


def _shape(proto: Any) -> tuple[int, ...] | None:
    return None if proto.unknown_rank else tuple(dim.size for dim in proto.dim)
