"""What a model takes. A script does not say, so that is found by clues, guesses and trials."""

from collections.abc import Sequence
from typing import Any

from tensorkiln.tensors import DATATYPES, FREE, Shape

_DATATYPES = {f"torch.{dtype.name}": datatype for dtype, datatype in DATATYPES.items()}
PYTHON_TYPES = {
    "BoolType": "BOOL",
    "IntType": "INT64",
    "FloatType": "FP64",
    "NumberType": "FP64",
    "StringType": "BYTES",
}


def shape_of(tensor: Any) -> Shape:
    return tuple(size if isinstance(size, int) else FREE for size in tensor.shape)


def input_names(values: Sequence[Any]) -> list[str]:
    """`%x.1` is `x`. One with no name of its own goes by its position."""
    names = [value.debugName().split(".")[0] for value in values]
    return [
        name if name.isidentifier() and names.count(name) == 1 else f"input_{index}"
        for index, name in enumerate(names)
    ]


def type_name(dtype: Any) -> str:
    """The datatype, or PyTorch's own name for one that the protocol lacks."""
    return _DATATYPES.get(str(dtype), str(dtype).removeprefix("torch.").upper())
