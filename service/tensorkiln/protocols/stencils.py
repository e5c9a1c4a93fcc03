"""Reads and writes many messages at once, where they differ only in their numbers and their id.

A stencil is cut by probing a codec with numbers that can be found again, so it works for any HTTP
protocol. It never explains a fault: it gives up, and leaves the messages to the codec.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
import orjson
import simdjson

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Body, Decoded, HttpCodec, OtherSignature
from tensorkiln.protocols.json_body import has_negative_zero, wide_numbers
from tensorkiln.protocols.json_tensors import TensorReader, to_json
from tensorkiln.tensors import DATATYPES, Array, Shape, Tensors

_LIST = re.compile(rb"\[[-+.\deE \t\r\n,\[\]]*\]")
_NUMBER = re.compile(rb"[-+.\deE]+")
_NOT_PUNCTUATION = b"-+.0123456789eE \t\r\n"
_STRING = re.compile(rb':\s*"([^"\\]*)"')
# The characters that stand for themselves in a JSON string, whoever writes it.
_VERBATIM = bytes(range(0x20, 0x7F)).translate(None, b'"\\')
_MARK = b"mark-of-a-stencil"
_MOST_PROBES = 128
_FEW_BYTES = 2048

_reader_of = lru_cache(1024)(TensorReader)


class Misfit(Exception):
    """The stencil cannot vouch for these messages."""


class Tag(NamedTuple):
    """A string of the request that the reply repeats, such as its id."""

    found: re.Match[bytes]
    marked_form: object
    """The form of the request with `_MARK` for that string."""


@dataclass(frozen=True, slots=True)
class _Field:
    """The list of numbers that is one input."""

    name: str
    datatype: str
    shape: Shape
    punctuation: bytes

    def read(self, lists: list[bytes]) -> Array:
        count = len(lists)
        # No comma between them, or one message could open a list that the next one closes.
        punctuation = b"\0".join(lists).translate(None, _NOT_PUNCTUATION)
        if punctuation != b"\0".join([self.punctuation] * count):
            raise Misfit
        text = b"[%s]" % b",".join(lists)
        reader = _reader_of(self.datatype, (count * self.shape[0], *self.shape[1:]))
        try:
            # Setting simdjson up costs more than it saves on a few numbers.
            if count == 1 and len(text) < _FEW_BYTES and not has_negative_zero(text):
                return reader.read(msgspec.json.decode(lists[0]))
            wide = wide_numbers(simdjson.Parser().parse(text), self.datatype)
            if np.count_nonzero(wide) < wide.size and has_negative_zero(text):
                raise Misfit
            return reader.read(wide)
        except (ValueError, TypeError, RuntimeError):
            raise Misfit from None


class JsonStencil:
    def __init__(self, codec: HttpCodec, body: bytes, request: Decoded) -> None:
        """`request` is what the codec made of `body`."""
        lists, strings = list(_LIST.finditer(body)), list(_STRING.finditer(body))
        too_many = len(lists) + len(strings) > _MOST_PROBES
        if too_many or not all(map(_is_numeric, request.inputs.values())):
            raise Misfit
        named = [(name, at) for at in lists if (name := _input_at(at, codec, request))]
        if not named or sorted(name for name, _ in named) != sorted(request.inputs):
            raise Misfit
        holes: dict[tuple[int, int], _Field | None] = {}
        for name, at in named:
            array, punctuation = request.inputs[name], at[0].translate(None, _NOT_PUNCTUATION)
            holes[at.span()] = _Field(name, DATATYPES[array.dtype], array.shape, punctuation)
        self.tag = next(filter(None, (_tag_at(at, codec, request) for at in strings)), None)
        if self.tag:
            holes[self.tag.found.span(1)] = None
        self._fields = [holes[span] for span in sorted(holes)]
        self.prefix, *self._between, self.suffix = _around(body, sorted(holes))
        if not _equal(self.read([body])[0], request.inputs):
            raise Misfit

    def read(self, bodies: list[bytes]) -> tuple[Tensors, list[bytes]]:
        """Of bodies with the prefix and the suffix: the inputs, joined, and any tags."""
        inside = slice(len(self.prefix), -len(self.suffix) or None)
        columns = [[body[inside] for body in bodies]]
        for literal in self._between:
            parts = [rest.partition(literal) for rest in columns.pop()]
            if b"" in [part[1] for part in parts]:
                raise Misfit
            columns += [part[0] for part in parts], [part[2] for part in parts]
        inputs, tags = {}, []
        for field, column in zip(self._fields, columns, strict=True):
            if field:
                inputs[field.name] = field.read(column)
            elif b"".join(tags := column).translate(None, _VERBATIM):
                raise Misfit
        return inputs, tags


class BinaryStencil:
    """For requests with one and the same JSON, which the bytes of every input follow."""

    suffix, tag = b"", None

    def __init__(self, codec: HttpCodec, message: Body, request: Decoded) -> None:
        body, json_length = message
        if not request.inputs or not all(map(_is_numeric, request.inputs.values())):
            raise Misfit
        self.prefix, self._length = body[:json_length], len(body)
        start = len(self.prefix)
        noise = np.random.default_rng(0).integers(256, size=len(body) - start, dtype=np.uint8)
        # They differ in every byte, so an input that is in the JSON cannot seem to be in both.
        probe, trial = self.prefix + noise.tobytes(), self.prefix + (~noise).tobytes()
        self._fields = []
        for name, array in codec.decode((probe, json_length)).inputs.items():
            if not (span := _only_span(probe, array.tobytes(), start)):
                raise Misfit
            self._fields.append((name, slice(*span), array.dtype, array.shape[1:]))
        for each in (body, trial):
            if not _equal(self.read([each])[0], codec.decode((each, json_length)).inputs):
                raise Misfit

    def read(self, bodies: list[bytes]) -> tuple[Tensors, list[bytes]]:
        if {*map(len, bodies)} != {self._length}:
            raise Misfit
        table = np.frombuffer(b"".join(bodies), np.uint8).reshape(len(bodies), -1)
        inputs = {
            name: table[:, columns].copy().view(dtype).reshape(-1, *row)
            for name, columns, dtype, row in self._fields
        }
        return inputs, []


class ReplyStencil:
    def __init__(
        self, codec: HttpCodec, outputs: Tensors, form: object, tag: Tag | None = None
    ) -> None:
        """For outputs that are like these in type and shape."""
        if not all(map(_is_numeric, outputs.values())):
            raise Misfit
        random = np.random.default_rng(0)
        # The two differ in every number, so the trial shows up any that the probe did not find.
        probe, trial = (
            {name: _like(array, random, *span) for name, array in outputs.items()}
            for span in ((0.8, 1), (0.1, 0.7))
        )
        content, self._json_length = codec.encode(probe, tag.marked_form if tag else form)
        text = bytes(content)
        self._layouts = {name: (array.dtype, array.shape) for name, array in outputs.items()}
        # An output is written flat, or nested, or as raw bytes, or not at all.
        holes: dict[tuple[int, int], tuple[str, Shape | None] | None] = {}
        for name, array in probe.items():
            for shape in [None] if self._json_length else [(array.size,), array.shape]:
                if span := _only_span(text, _numbers(array, 1, shape)[0]):
                    holes[span] = name, shape
                    break
        if tag:
            # Tags differ in length, and so would the JSON before binary data.
            if self._json_length or not (span := _only_span(text, _MARK)):
                raise Misfit
            holes[span] = None
        self._fields = [holes[span] for span in sorted(holes)]
        literals = _around(text, sorted(holes))
        self._template = b"%s".join(literal.replace(b"%", b"%%") for literal in literals)
        self.length = len(text)
        tags = [tag.found[1]] if tag else []
        if not holes or self.write(trial, 1, tags) != [codec.encode(trial, form)]:
            raise Misfit

    def write(self, outputs: Tensors, count: int, tags: list[bytes]) -> list[Body]:
        """The replies to `count` requests, whose outputs are joined on their first axis."""
        for name, (dtype, shape) in self._layouts.items():
            array = outputs[name]
            if array.dtype != dtype or array.shape != (count * shape[0], *shape[1:]):
                raise Misfit
        template, json_length = self._template, self._json_length
        columns = [
            _numbers(outputs[field[0]], count, field[1]) if field else tags
            for field in self._fields
        ]
        return [(template % numbers, json_length) for numbers in zip(*columns, strict=True)]


def _input_at(found: re.Match[bytes], codec: HttpCodec, request: Decoded) -> str | None:
    """The input that takes the numbers of this list in their order, while all else stays."""
    count = len(_NUMBER.findall(found[0]))
    # Twice, in case the first probe is what the list held already.
    for seed in (0, 1):
        probe = np.random.default_rng(seed).integers(1, 128, count)
        numbers = iter(probe)
        pieces = _NUMBER.split(found[0])
        probed = b"".join(b"%s%d" % (piece, next(numbers)) for piece in pieces[:-1]) + pieces[-1]
        if not (other := _decoded_with(probed, found.span(), found.string, codec)):
            return None
        for name, array in request.inputs.items():
            if array.size == count and not np.array_equal(array.ravel(), probe):
                expected = request.inputs | {name: probe.astype(array.dtype).reshape(array.shape)}
                if other.form == request.form and _equal(other.inputs, expected):
                    return name
    return None


def _tag_at(found: re.Match[bytes], codec: HttpCodec, request: Decoded) -> Tag | None:
    other = _decoded_with(_MARK, found.span(1), found.string, codec)
    if other and other.form != request.form and _equal(other.inputs, request.inputs):
        return Tag(found, other.form)
    return None


def _decoded_with(
    probe: bytes, span: tuple[int, int], body: bytes, codec: HttpCodec
) -> Decoded | None:
    try:
        return codec.decode((probe.join(_around(body, [span])), None))
    except (KilnError, OtherSignature):
        return None


def _around(text: bytes, spans: list[tuple[int, int]]) -> list[bytes]:
    """The text before, between and after spans that are in order."""
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _only_span(text: bytes, part: bytes, start: int = 0) -> tuple[int, int] | None:
    at = text.find(part, start)
    return (at, at + len(part)) if 0 <= at == text.rfind(part) else None


def _numbers(array: Array, count: int, shape: Shape | None) -> list[bytes]:
    """Each request's part of the array: raw, or as JSON without the brackets at its two ends."""
    if shape is None:
        raw, size = array.tobytes(), array.nbytes // count
        return [raw[start : start + size] for start in range(0, len(raw), size)]
    depth = len(shape)
    text = orjson.dumps(to_json(array).reshape(count, *shape), option=orjson.OPT_SERIALIZE_NUMPY)
    if b"n" in text:
        # "null", for a number that is not finite.
        raise Misfit
    return text[depth + 1 : -depth - 1].split(b"]" * depth + b"," + b"[" * depth)


def _like(array: Array, random: np.random.Generator, low: float, high: float) -> Array:
    most = 128 if array.dtype.itemsize == 1 else 30_000
    return (most * random.uniform(low, high, array.shape)).astype(array.dtype)


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "fiu" and array.ndim > 0 and array.size > 0


def _equal(one: Tensors, other: Tensors) -> bool:
    """To the bit."""
    first, second = (
        {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}
        for tensors in (one, other)
    )
    return first == second
