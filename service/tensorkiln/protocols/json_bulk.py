"""Reads the numbers of a long JSON body straight into arrays, with simdjson."""

import itertools
import json
import threading
from typing import Any

import numpy as np
import simdjson

from tensorkiln.protocols.codec import Contract
from tensorkiln.protocols.json_tensors import wide_dtype
from tensorkiln.protocols.json_text import check_structure, has_negative_zero, occurrences
from tensorkiln.tensors import Array, Shape

_BUFFER_TYPES: dict[str, Any] = {"f": "d", "i": "i", "u": "u"}
# simdjson finds a member by walking the object, so to read them all takes the square of this.
_MOST_KEYS = 1024


class _Kept(threading.local):
    """A new parser spends a fifth of its time on page faults. This one's buffers stay."""

    MOST_BYTES = 4 << 20

    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_kept = _Kept()


class Bulk:
    """A large body, whose numbers go straight into arrays. It raises at whatever is unusual."""

    def __init__(self, text: bytes, contract: Contract) -> None:
        parser = _kept.parser if len(text) <= _Kept.MOST_BYTES else simdjson.Parser()
        self.root: Any = parser.parse(text)
        self._text, self._contract = text, contract
        self._effort = 0.0
        self._lists = 0
        self._has_zero = False

    def items(self, array: Any) -> list[Any]:
        self._spend(len(array))
        self._lists += 1
        return list(array)

    def members(self, members: Any, *skipped: str) -> dict[str, Any]:
        """An object's members as plain values, without those that hold tensors."""
        values = {key: members[key] for key in self.keys(members) if key not in skipped}
        for key, value in values.items():
            if isinstance(value, simdjson.Array | simdjson.Object):
                self._spend(len(text := members[key].mini) / 4)
                self._lists += occurrences(text, "[")
                values[key] = json.loads(text)
                # At most three levels lie around it.
                check_structure(text, self._contract.max_json_depth - 3)
        return values

    def keys(self, members: Any) -> list[str]:
        if len(members) > _MOST_KEYS:
            raise ValueError("there are too many keys")
        self._spend(3 * len(members))
        keys = list(members.keys())
        if len(set(keys)) != len(keys):
            raise ValueError
        return keys

    def numbers(self, data: Any, datatype: str, shape: Shape) -> Array:
        """The flat values of `data`, whose lists must be nested in `shape`."""
        if datatype in ("BOOL", "BYTES"):
            raise TypeError
        level = [data]
        for depth, size in enumerate(shape):
            if depth:
                self._spend(len(level) * shape[depth - 1] / 8)
                level = list(itertools.chain.from_iterable(level))
            if {*map(len, level)} != {size}:
                raise ValueError
            self._lists += len(level)
        values = wide_numbers(data, datatype)
        self._has_zero |= values.dtype.kind == "f" and not values.all()
        return values

    def is_exact(self) -> bool:
        # simdjson flattens any nesting, so a list that was not counted means ragged data.
        return self._lists == occurrences(self._text, "[") and not (
            self._has_zero and has_negative_zero(self._text)
        )

    def _spend(self, microseconds: float) -> None:
        self._effort += microseconds
        self._contract.check_effort(self._effort)


def wide_numbers(data: Any, datatype: str) -> Array:
    """The values of a list that simdjson has parsed, flat however it is nested."""
    dtype = wide_dtype(datatype)
    return np.frombuffer(data.as_buffer(of_type=_BUFFER_TYPES[dtype.kind]), dtype)
