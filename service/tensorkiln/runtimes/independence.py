"""Which requests the compiler's proof of independent rows covers."""

from tensorkiln.documents import MERGED_RANK, EngineInfo
from tensorkiln.tensors import FREE, Signature, Tensors


class Independence:
    """Only where it counts rows may they be merged with others, split up or padded."""

    def __init__(self, info: EngineInfo, signature: Signature) -> None:
        self._proven, self._needs_alignment = info.batching, info.batching_aligned
        self._declared = {s.name: s.shape or (FREE,) * MERGED_RANK for s in signature.required}

    def rows(self, inputs: Tensors) -> int | None:
        """None unless these are just the required inputs, with the same number of rows in each."""
        if not self._proven or inputs.keys() != self._declared.keys():
            return None
        counts = set()
        for name, array in inputs.items():
            if array.ndim != len(self._declared[name]) or not array.size:
                return None
            counts.add(len(array))
        if len(counts) != 1 or (self._needs_alignment and not self._are_aligned(inputs)):
            return None
        return counts.pop()

    def _are_aligned(self, inputs: Tensors) -> bool:
        """Whether they agree in the free sizes of each axis."""
        free = {
            (axis, inputs[name].shape[axis])
            for name, shape in self._declared.items()
            for axis, size in enumerate(shape)
            if size == FREE
        }
        return len(free) == len(dict(free))
