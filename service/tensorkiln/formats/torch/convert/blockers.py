"""What the exporters drop from a script without a word, in code that trials may never reach."""

from typing import Any

from tensorkiln.formats.torch.inference_mode import arguments_of
from tensorkiln.runtimes.torch.graphs import nodes_of

_READS_VALUES = {"aten::Bool", "aten::item", "aten::Float", "aten::equal", "aten::allclose"}


def blocker_of(graph: Any) -> str | None:
    from_values: set[int] = set()
    for node in nodes_of(graph):
        steered = any(value.unique() in from_values for value in node.inputs())
        for inner in (each for block in node.blocks() for each in nodes_of(block)):
            if steered and node.kind() == "prim::If" and inner.kind() == "prim::RaiseException":
                return "it raises an exception for some values, where an ONNX engine would answer"
            if _writes_shared_memory(inner):
                return f"a branch or loop changes a view in place ({inner.kind()}), unlike ONNX"
        if steered or (node.kind() in _READS_VALUES and _is_tensor(node.inputsAt(0))):
            from_values.update(each.unique() for each in node.outputs() if not _is_tensor(each))
    return None


def _writes_shared_memory(node: Any) -> bool:
    if _aliasing(node) != "write" or not _is_tensor(target := node.inputsAt(0)):
        return False
    readers = (use.user for use in target.uses() if use.offset == 0)
    return any(_aliasing(each) == "view" for each in (target.node(), *readers))


def _aliasing(node: Any) -> str | None:
    """How an op's result relates to its first operand."""
    alias = next((argument.alias_info for argument in arguments_of(node)), None)
    return None if alias is None else "write" if alias.is_write else "view"


def _is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")
