"""What the exporters drop from a model without a word, in code that trials may never reach."""

import re
from typing import Any

from tensorkiln.formats.torch.walk import arguments_of, is_tensor
from tensorkiln.runtimes.torch.graphs import nodes_of

_READS_VALUES = {"aten::Bool", "aten::item", "aten::Float", "aten::equal", "aten::allclose"}
# Nearly every program also has guards that rule out sizes of 0 and 1, which select no branch.
_BRANCH_GUARD = re.compile(r"<|== \d|^L\S+ >=? \d\d")
_RAISES = "it raises an exception for some values, where an ONNX engine would answer"


def program_blocker(program: Any, ops: set[str]) -> str | None:
    if "aten::_assert_async" in ops:
        return _RAISES
    if guard := next(filter(_BRANCH_GUARD.search, program._guards_code), None):
        return (
            f"it holds only where {guard}, and an ONNX engine would answer for other sizes too; "
            "export it with a `Dim` that says so"
        )
    return None


def script_blocker(graph: Any) -> str | None:
    from_values: set[int] = set()
    for node in nodes_of(graph):
        steered = any(value.unique() in from_values for value in node.inputs())
        for inner in (each for block in node.blocks() for each in nodes_of(block)):
            if steered and node.kind() == "prim::If" and inner.kind() == "prim::RaiseException":
                return _RAISES
            if _writes_shared_memory(inner):
                return f"a branch or loop changes a view in place ({inner.kind()}), unlike ONNX"
        if steered or (node.kind() in _READS_VALUES and is_tensor(node.inputsAt(0))):
            from_values.update(each.unique() for each in node.outputs() if not is_tensor(each))
    return None


def _writes_shared_memory(node: Any) -> bool:
    if _aliasing(node) != "write" or not is_tensor(target := node.inputsAt(0)):
        return False
    readers = (use.user for use in target.uses() if use.offset == 0)
    return any(_aliasing(each) == "view" for each in (target.node(), *readers))


def _aliasing(node: Any) -> str | None:
    """How an op's result relates to its first operand."""
    alias = next((argument.alias_info for argument in arguments_of(node)), None)
    return None if alias is None else "write" if alias.is_write else "view"
