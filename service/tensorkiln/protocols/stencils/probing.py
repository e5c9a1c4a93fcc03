"""What the stencils of requests and of replies share."""

import re
from typing import NamedTuple

from tensorkiln.tensors import Array

MARK = b"mark-of-a-stencil"


class Misfit(Exception):
    """The stencil cannot vouch for these messages."""


class Tag(NamedTuple):
    """A string of the request that the reply repeats, such as its id."""

    found: re.Match[bytes]
    marked_form: object
    """The form of the request with `MARK` for that string."""


def around(text: bytes, spans: list[tuple[int, int]]) -> list[bytes]:
    """The text before, between and after spans that are in order."""
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def only_span(text: bytes, part: bytes, start: int = 0) -> tuple[int, int] | None:
    at = text.find(part, start)
    return (at, at + len(part)) if 0 <= at == text.rfind(part) else None


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "fiu" and array.ndim > 0 and array.size > 0
