"""What the ops that consume a scripted argument give away about its type and size."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from tensorkiln.formats.reach import reachable
from tensorkiln.formats.torch.interface.ports import Port
from tensorkiln.formats.torch.walk import is_tensor
from tensorkiln.tensors import FREE, Shape

_KEEP_TYPE = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "slice", "select"}
_KEEP_TYPE |= {"t", "transpose", "permute", "expand", "repeat", "unchecked_cast", "clone", "cpu"}
_KEEP_RANK = {"add", "sub", "mul", "div", "to", "contiguous", "pad", "permute", "transpose"}
# The op, and which of its operands.
_INDEXES = {("embedding", 1), ("embedding_bag", 1), ("index_select", 2), ("gather", 2)}
_INDEXES |= {("one_hot", 0), ("_pack_padded_sequence", 1)}
_CONDITIONS = {("masked_fill", 1), ("masked_fill_", 1), ("where", 0), ("masked_select", 1)}
_CONDITIONS |= {("bitwise_not", 0)}
# From a constant on the left or the right, to the last size before the comparison turns.
_ORDERS = {"lt": (0, -1), "le": (-1, 0), "gt": (-1, 0), "ge": (0, -1)}
# The axis of the weight that meets the features.
_FEATURE_AXES = {"linear": 1, "matmul": 0, "mm": 0, "addmm": 0, "lstm": 1, "gru": 1}
_FEATURE_AXES |= {"conv1d": 1, "conv2d": 1, "conv3d": 1, "_convolution": 1, "conv_transpose2d": 0}
_FEATURE_AXES |= {"rnn_tanh": 1, "rnn_relu": 1, "lstm_cell": 1, "gru_cell": 1}
_FEATURE_AXES |= {"batch_norm": 0, "layer_norm": 0, "group_norm": 0}


def tensor_port(name: str, values: list[Any], floats: str) -> Port:
    """`values` stand for the argument in a frozen graph, and `floats` is its weights' type."""
    datatype, entries = _named_type(name) or floats, None
    for use in _uses(values, through=_KEEP_TYPE):
        if (_op(use.user), use.offset) in _INDEXES:
            datatype = "INT64"
            table = use.user.inputsAt(0).toIValue()
            entries = len(table) if "embedding" in _op(use.user) and table is not None else entries
        elif (_op(use.user), use.offset) in _CONDITIONS:
            datatype = "BOOL"
    datatypes = tuple(dict.fromkeys((datatype, "INT64", floats, "BOOL")))
    features = next(_features(values), None) if datatype == floats else None
    return Port(name, datatypes, _convolved_shape(values), entries=entries, features=features)


def compared_with(values: list[Any]) -> tuple[int, ...]:
    """Such as the sample rates that a speech model insists on."""
    users = (use.user for use in _uses(values) if _op(use.user) in ("eq", "ne"))
    others = (operand.toIValue() for user in users for operand in user.inputs())
    return tuple(dict.fromkeys(other for other in others if type(other) is int))[:4]


def parts_of(values: list[Any]) -> dict[int | str, list[Any]]:
    """The values that a graph takes out of a tuple, list or dict, by index or key."""
    parts: dict[int | str, list[Any]] = {}
    for use in _uses(values, through={"unchecked_cast"}):
        if _op(use.user) in ("TupleUnpack", "ListUnpack"):
            for index, part in enumerate(use.user.outputs()):
                parts.setdefault(index, []).append(part)
        elif _op(use.user) in ("TupleIndex", "__getitem__", "get") and use.offset == 0:
            key = use.user.inputsAt(1).toIValue()
            if key is not None:
                parts.setdefault(key, []).append(use.user.output())
    return parts


def asserted_sizes(graph: Any) -> set[int] | None:
    """Each `n` that the author's own asserts tell from `n + 1`. None if there are no asserts."""
    conditions = [
        branch.input()
        for node in graph.findAllNodes("prim::RaiseException")
        # PyTorch's layers raise for what their ops could not compute anyway.
        if "code/__torch__/torch/" not in node.sourceRange()
        and (branch := node.owningBlock().owningNode())
        and branch.kind() == "prim::If"
    ]

    def operands(value: Any) -> list[Any]:
        node = value.node()
        ends = (end for block in node.blocks() for end in block.outputs())
        return [each for each in (*node.inputs(), *ends) if not is_tensor(each)]

    tests = (value.node() for value in reachable(conditions, operands))
    bounds = {
        bound + offset
        for test in tests
        for each, offset in zip(test.inputs(), _ORDERS.get(_op(test), ()), strict=False)
        if type(bound := each.toIValue()) is int
    }
    return bounds if conditions else None


def _named_type(name: str) -> str | None:
    if name.endswith(("_ids", "attention_mask", "lengths")):
        return "INT64"
    return "BOOL" if name.endswith("padding_mask") else None


def _convolved_shape(values: list[Any]) -> Shape | None:
    for use in _uses(values, through=_KEEP_RANK):
        if use.offset == 0 and (layer := re.fullmatch(r"conv(?:_transpose)?(\d)d", _op(use.user))):
            return (FREE,) * (int(layer[1]) + 2)
    return None


def _features(values: list[Any]) -> Iterator[int]:
    for use in _uses(values):
        if _op(use.user) in _FEATURE_AXES:
            for operand in use.user.inputs():
                weight = operand.toIValue()
                weight = next(iter(weight), None) if isinstance(weight, list) else weight
                if isinstance(weight, torch.Tensor) and weight.dim() > _FEATURE_AXES[_op(use.user)]:
                    yield weight.shape[_FEATURE_AXES[_op(use.user)]]


def _uses(values: list[Any], through: set[str] | None = None) -> Iterator[Any]:
    """Nearest first, following the results of the ops `through`, or else of all but `size`."""
    queue = deque(values)
    seen: set[int] = set()
    while queue:
        for use in queue.popleft().uses():
            yield use
            user = use.user
            if user.kind() == "prim::Return":
                user = user.owningBlock().owningNode()
            if user is None or (_op(user) not in through if through else _op(user) == "size"):
                continue
            queue.extend(value for value in user.outputs() if value.unique() not in seen)
            seen.update(value.unique() for value in user.outputs())


def _op(node: Any) -> str:
    return str(node.kind().partition("::")[2])
