"""Parses a JSON body, by the quickest parser that is exact for it.

simdjson takes long bodies of numbers and msgspec the others. Both give up on whatever is unusual or
wrong, and the standard library then reads it or names the fault.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

import msgspec

from tensorkiln.errors import InvalidRequest
from tensorkiln.protocols.codec import JSON_DEPTH
from tensorkiln.protocols.json_bulk import Bulk
from tensorkiln.protocols.json_text import (
    check_structure,
    has_negative_zero,
    is_surely_sound,
    too_deep,
)
from tensorkiln.protocols.ports import Ports

Document = TypeVar("Document")

# From here on, making a Python object of every number is most of a request's cost.
_BULK_BYTES = 4096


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
                if not is_surely_sound(text, self._max_depth):
                    check_structure(text, self._max_depth)
                return document
            except (ValueError, RecursionError):
                pass
        return parse_anything(text, self._kind, self._form, max_depth=self._max_depth)

    def _parse_long(self, text: bytes) -> Document | None:
        """Gives up on whatever is unusual, faults included."""
        contract = self._ports.contract
        if len(text) > contract.max_elements:
            self._ports.count(_values_in(text))
        if self._in_bulk:
            with suppress(ValueError, TypeError, LookupError, AttributeError, RuntimeError):
                bulk = Bulk(text, contract)
                document = self._in_bulk(bulk)
                if bulk.is_exact():
                    return document
        contract.check_effort(_values_in(text) / 2)
        return None


def parse_anything(
    text: bytes,
    kind: type[Document],
    form: str,
    what: str = "the body",
    max_depth: int = JSON_DEPTH,
) -> Document:
    """Takes NaN, Infinity, -0, UTF-16 and a byte-order mark, and explains every fault."""
    try:
        decoded = text.decode(json.detect_encoding(text))
        document = json.loads(decoded, parse_float=_finite, parse_int=_signed)
    except RecursionError:
        raise InvalidRequest(f"{what} is not valid: {too_deep(max_depth)}") from None
    except ValueError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}. Expected {form}") from None
    try:
        check_structure(decoded.encode(), max_depth)
        # Lax, so that 2.0 is a size. A tensor's values are not touched by that.
        return msgspec.convert(document, kind, strict=False)
    except ValueError as error:
        raise InvalidRequest(f"{what} is not valid: {str(error)[:300]}. Expected {form}") from None


def _values_in(text: bytes) -> int:
    """At most: every value but the outermost follows one of these."""
    return sum(map(text.count, (b",", b"[", b"{")))


def _finite(literal: str) -> float | int:
    """A literal past the range of a double stays out of range, instead of becoming Infinity."""
    number = float(literal)
    return number if math.isfinite(number) else int(math.copysign(1, number)) * 10**309


def _signed(literal: str) -> float | int:
    return -0.0 if literal == "-0" else int(literal)
