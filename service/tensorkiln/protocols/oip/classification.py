"""Triton's classification extension: an output's highest values, as `value:index[:label]`."""

import math
from typing import Self

import msgspec
import numpy as np

from tensorkiln.errors import InvalidRequest, TooLarge
from tensorkiln.protocols.codec import Contract
from tensorkiln.tensors import DTYPES, Array, TensorSpec


class Classes(msgspec.Struct, frozen=True):
    count: int
    labels: tuple[str, ...] | tuple[int, ...]
    by_row: bool
    """The first axis is a batch, so that each row has classes of its own."""

    @classmethod
    def of(cls, spec: TensorSpec, count: int) -> Self:
        if spec.datatype == "BYTES":
            raise InvalidRequest(f"the output {spec.name!r} holds strings, so it has no classes")
        # Triton's clients expect no batch axis from a model that is fixed to one row.
        by_row = spec.shape is None or spec.shape[:1] != (1,)
        return cls(count, spec.labels or (), by_row)

    def top(self, scores: Array, contract: Contract) -> Array:
        batch = scores.shape[:1] if self.by_row and scores.ndim > 1 else ()
        rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
        count = min(self.count, rows.shape[1])
        if len(rows) * count > contract.max_elements:
            raise TooLarge(f"{len(rows) * count} classes are more than --max-elements allows")
        contract.check_effort(2 * len(rows) * count + rows.size / 16)
        if rows.dtype.kind in "bV":
            rows = rows.astype(DTYPES["UINT8" if rows.dtype.kind == "b" else "FP32"])
        # Backwards twice, because an unsigned score cannot be negated. Ties keep their order.
        order = rows.shape[1] - 1 - np.argsort(rows[:, ::-1], kind="stable")[:, ::-1][:, :count]
        texts = [
            f"{row[index]!s}:{index}{f':{self.labels[index]}' if index < len(self.labels) else ''}"
            for row, indexes in zip(rows, order.tolist(), strict=True)
            for index in indexes
        ]
        return np.array(texts, object).reshape(*batch, count)
