"""Ways through TorchScript that only an upload needs. The runtime's `graphs` has the others."""

from typing import Any

import torch


def arguments_of(node: Any) -> list[Any]:
    """As the schema of a TorchScript node's op declares them."""
    if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
        return []
    return list(torch._C.parse_schema(node.schema()).arguments)


def is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")
