"""Parses a JSON body, by the quickest parser that is exact for it."""

import itertools
import json
import math
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
import simdjson

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.codec import JSON_DEPTH
from tensorkiln.protocols.json_tensors import wide_dtype
from tensorkiln.protocols.ports import Ports
from tensorkiln.tensors import Array, Shape

Document = TypeVar("Document")

# From here on, making a Python object of every number is most of a request's cost.
_BULK_BYTES = 4096
_FEW_OCCURRENCES = 16
_NEGATIVE_ZERO = re.compile(rb"-0[^.\deE]")
_TOKEN = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|[][{}]')
_NOT_STRUCTURE = b"0123456789+-.,eE \t\r\n"
_BUFFER_TYPES: dict[str, Any] = {"f": "d", "i": "i", "u": "u"}


class _Kept(threading.local):
    """A new parser spends a fifth of its time on page faults. This one's buffers stay."""

    MOST_BYTES = 4 << 20

    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_kept = _Kept()


class Bulk:
    """A large body, whose numbers go straight into arrays. It raises at whatever is unusual."""

    def __init__(self, text: bytes, max_depth: int) -> None:
        parser = _kept.parser if len(text) <= _Kept.MOST_BYTES else simdjson.Parser()
        self.root: Any = parser.parse(text)
        self._text, self._max_depth = text, max_depth
        self._lists = 0
        self._has_zero = False

    def items(self, array: Any) -> list[Any]:
        self._lists += 1
        return list(array)

    def members(self, members: Any, *skipped: str) -> dict[str, Any]:
        """An object's members as plain values, without those that hold tensors."""
        values = {key: members[key] for key in self.keys(members) if key not in skipped}
        for key, value in values.items():
            if isinstance(value, simdjson.Array | simdjson.Object):
                self._lists += _occurrences(text := members[key].mini, "[")
                values[key] = json.loads(text)
                # At most three levels lie around it.
                _check_structure(text, self._max_depth - 3)
        return values

    def keys(self, members: Any) -> list[str]:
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
            level = list(itertools.chain.from_iterable(level)) if depth else level
            if {*map(len, level)} != {size}:
                raise ValueError
            self._lists += len(level)
        values = wide_numbers(data, datatype)
        self._has_zero |= values.dtype.kind == "f" and not values.all()
        return values

    def is_exact(self) -> bool:
        # simdjson flattens any nesting, so a list that was not counted means ragged data.
        return self._lists == _occurrences(self._text, "[") and not (
            self._has_zero and has_negative_zero(self._text)
        )


class JsonBody(Generic[Document]):
    """Reads one kind of document for one model. `form` shows what it should look like."""

    def __init__(
        self,
        kind: type[Document],
        form: str,
        ports: Ports,
        in_bulk: Callable[[Bulk], Document] | None = None,
    ) -> None:
        self._kind, self._form, self._ports, self._in_bulk = kind, form, ports, in_bulk
        self._decode = msgspec.json.Decoder(kind).decode
        self._short = min(_BULK_BYTES, ports.contract.max_elements)
        self._max_depth = ports.contract.max_json_depth

    def parse(self, text: bytes) -> Document:
        if len(text) > self._short and (document := self._parse_long(text)) is not None:
            return document
        if not has_negative_zero(text):
            try:
                document = self._decode(text)
                if not _is_surely_sound(text, self._max_depth):
                    _check_structure(text, self._max_depth)
                return document
            except (ValueError, RecursionError):
                pass
        return parse_anything(text, self._kind, self._form, max_depth=self._max_depth)

    def _parse_long(self, text: bytes) -> Document | None:
        """Gives up on whatever is unusual, faults included."""
        if len(text) > self._ports.contract.max_elements:
            # Every value but the outermost follows one of these.
            self._ports.count(sum(map(text.count, (b",", b"[", b"{"))))
        if self._in_bulk is None:
            return None
        try:
            bulk = Bulk(text, self._max_depth)
            document = self._in_bulk(bulk)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError):
            return None
        return document if bulk.is_exact() else None


def parse_anything(
    text: bytes,
    kind: type[Document],
    form: str,
    what: str = "the body",
    max_depth: int = JSON_DEPTH,
) -> Document:
    """Takes NaN, Infinity, -0, UTF-16 and a byte-order mark, and explains every fault."""
    try:
        document = json.loads(text, parse_float=_finite, parse_int=_signed)
    except RecursionError:
        raise InvalidRequest(f"{what} is not valid: {_too_deep(max_depth)}") from None
    except ValueError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}. Expected {form}") from None
    try:
        as_utf8 = text.decode(json.detect_encoding(text), "replace").encode()
        _check_structure(as_utf8, max_depth)
        # Lax, so that 2.0 is a size. A tensor's values are not touched by that.
        return msgspec.convert(document, kind, strict=False)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not valid: {str(error)[:300]}. Expected {form}") from None


def wide_numbers(data: Any, datatype: str) -> Array:
    """The values of a list that simdjson has parsed, flat however it is nested."""
    dtype = wide_dtype(datatype)
    return np.frombuffer(data.as_buffer(of_type=_BUFFER_TYPES[dtype.kind]), dtype)


def has_negative_zero(text: bytes) -> bool:
    """The quick parsers read -0 as the integer 0, which has no sign."""
    if len(text) <= _BULK_BYTES:
        return bool(_NEGATIVE_ZERO.search(text))
    # The pattern stops at every minus sign, and takes nearly as long as the parser.
    codes = np.frombuffer(text, np.uint8)
    found = codes[:-2] == ord("-")
    found &= codes[1:-1] == ord("0")
    found &= codes[2:] != ord(".")
    return bool(codes[2:][found].tobytes().translate(None, b"0123456789eE"))


def _check_structure(text: bytes, max_depth: int) -> None:
    """For text that has been parsed. Parsers keep one value of a repeated key, and say nothing."""
    depth = 0
    objects: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        if token[2]:
            key = json.loads(token[1]) if b"\\" in token[1] else token[1][1:-1].decode()
            if key in objects[-1]:
                raise ValueError(f"the key {key[:100]!r} is given twice in one object")
            objects[-1].add(key)
        elif not token[1]:
            depth += 1 if token[0] in b"[{" else -1
            if depth > max_depth:
                raise _too_deep(max_depth)
            if token[0] == b"{":
                objects.append(set())
            elif token[0] == b"}":
                objects.pop()


def _is_surely_sound(text: bytes, max_depth: int) -> bool:
    """Without their numbers most requests are alike. Keys that differ then did so before, too."""
    short = len(text) <= _BULK_BYTES and b"\\" not in text
    return short and _is_sound(text.translate(None, _NOT_STRUCTURE), max_depth)


@lru_cache(256)
def _is_sound(outline: bytes, max_depth: int) -> bool:
    try:
        _check_structure(outline, max_depth)
    except ValueError:
        return False
    return True


def _too_deep(max_depth: int) -> ValueError:
    return ValueError(f"it is nested too deeply, over the {max_depth} levels of --max-json-depth")


def _occurrences(text: bytes, character: str) -> int:
    """Skipping from one to the next is five times as quick, while there are few."""
    at = -1
    for count in range(_FEW_OCCURRENCES):
        if (at := text.find(ord(character), at + 1)) < 0:
            return count
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def _finite(literal: str) -> float | int:
    """A literal past the range of a double stays out of range, instead of becoming Infinity."""
    number = float(literal)
    return number if math.isfinite(number) else int(math.copysign(1, number)) * 10**309


def _signed(literal: str) -> float | int:
    return -0.0 if literal == "-0" else int(literal)
