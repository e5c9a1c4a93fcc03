"""The one word by which a status tells what a model computes in."""

from collections import Counter
from collections.abc import Iterable

from tensorkiln.tensors import FLOATS

_PRECISIONS = {name: name.lower() for name in FLOATS} | {"INT8": "int8", "UINT8": "int8"}


def commonest_precision(amounts: Iterable[tuple[str | None, int]]) -> str:
    """Each is a datatype, and how much of it some part of the model has."""
    totals: Counter[str] = Counter()
    for datatype, amount in amounts:
        if datatype in _PRECISIONS:
            totals[_PRECISIONS[datatype]] += amount
    return max(totals, key=totals.__getitem__, default="fp32")
