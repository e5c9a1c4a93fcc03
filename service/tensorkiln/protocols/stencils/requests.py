"""Stencils that read the inputs of many requests at once."""

import re
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
import simdjson

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Body, Decoded, HttpCodec, OtherSignature
from tensorkiln.protocols.json_bulk import wide_numbers
from tensorkiln.protocols.json_tensors import TensorReader
from tensorkiln.protocols.json_text import has_negative_zero
from tensorkiln.protocols.stencils.probing import MARK, Misfit, Tag, around, is_numeric, only_span
from tensorkiln.tensors import DATATYPES, Array, Shape, Tensors

_LIST = re.compile(rb"\[[-+.\deE \t\r\n,\[\]]*\]")
_NUMBER = re.compile(rb"[-+.\deE]+")
_NOT_PUNCTUATION = b"-+.0123456789eE \t\r\n"
_STRING = re.compile(rb':\s*"([^"\\]*)"')
# The characters that stand for themselves in a JSON string, whoever writes it.
_VERBATIM = bytes(range(0x20, 0x7F)).translate(None, b'"\\')
_MOST_PROBES = 128
_FEW_BYTES = 2048

_reader_of = lru_cache(1024)(TensorReader)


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
        if too_many or not all(map(is_numeric, request.inputs.values())):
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
        self.prefix, *self._between, self.suffix = around(body, sorted(holes))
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
        if not request.inputs or not all(map(is_numeric, request.inputs.values())):
            raise Misfit
        self.prefix, self._length = body[:json_length], len(body)
        start = len(self.prefix)
        noise = np.random.default_rng(0).integers(256, size=len(body) - start, dtype=np.uint8)
        # They differ in every byte, so an input that is in the JSON cannot seem to be in both.
        probe, trial = self.prefix + noise.tobytes(), self.prefix + (~noise).tobytes()
        self._fields = []
        for name, array in codec.decode((probe, json_length)).inputs.items():
            if not (span := only_span(probe, array.tobytes(), start)):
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
    other = _decoded_with(MARK, found.span(1), found.string, codec)
    if other and other.form != request.form and _equal(other.inputs, request.inputs):
        return Tag(found, other.form)
    return None


def _decoded_with(
    probe: bytes, span: tuple[int, int], body: bytes, codec: HttpCodec
) -> Decoded | None:
    try:
        return codec.decode((probe.join(around(body, [span])), None))
    except (KilnError, OtherSignature):
        return None


def _equal(one: Tensors, other: Tensors) -> bool:
    """To the bit."""
    first, second = (
        {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}
        for tensors in (one, other)
    )
    return first == second
