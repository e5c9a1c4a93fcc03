"""Reads and writes many messages at once, where they differ only in their numbers.

A stencil is cut by probing a codec with numbers that can be found again, so it works for any HTTP
protocol. It never explains a fault: it gives up, and leaves the messages to the codec.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import simdjson

from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import Body, Codec, Decoded
from tensorkiln.protocols.json_body import NEGATIVE_ZERO
from tensorkiln.protocols.json_tensors import TensorReader, to_json, wide_dtype
from tensorkiln.tensors import DATATYPES, Array, Shape, Tensors

_LIST = re.compile(rb"\[[-+.\deE \t\r\n,\[\]]*\]")
_NUMBER = re.compile(rb"[-+.\deE]+")
_NOT_PUNCTUATION = b"-+.0123456789eE \t\r\n"
_BUFFER_TYPES: dict[str, Any] = {"f": "d", "i": "i", "u": "u"}
_MOST_LISTS = 64


class Misfit(Exception):
    """The stencil cannot vouch for these messages."""


@dataclass(frozen=True, slots=True)
class _Field:
    """The list of numbers that is one input, and the text that follows it."""

    name: str
    datatype: str
    shape: Shape
    punctuation: bytes
    follower: bytes

    def read(self, lists: list[bytes]) -> Array:
        count = len(lists)
        # No comma between them, or one message could open a list that the next one closes.
        punctuation = b"\0".join(lists).translate(None, _NOT_PUNCTUATION)
        if punctuation != b"\0".join([self.punctuation] * count):
            raise Misfit
        text, dtype = b"[%s]" % b",".join(lists), wide_dtype(self.datatype)
        try:
            numbers: Any = simdjson.Parser().parse(text)
            wide = np.frombuffer(numbers.as_buffer(of_type=_BUFFER_TYPES[dtype.kind]), dtype)
            # It reads -0 as the integer 0, which has no sign.
            if np.count_nonzero(wide) < wide.size and NEGATIVE_ZERO.search(text):
                raise Misfit
            return TensorReader(self.datatype, (count * self.shape[0], *self.shape[1:])).read(wide)
        except (ValueError, TypeError, RuntimeError):
            raise Misfit from None


class JsonStencil:
    def __init__(self, codec: Codec[Body, Body], body: bytes, request: Decoded) -> None:
        """`request` is what the codec made of `body`."""
        lists = list(_LIST.finditer(body))
        if len(lists) > _MOST_LISTS or not all(map(_is_numeric, request.inputs.values())):
            raise Misfit
        found = [(name, at) for at in lists if (name := _input_at(at, codec, request))]
        if not found or sorted(name for name, _ in found) != sorted(request.inputs):
            raise Misfit
        self.prefix, self.suffix = body[: found[0][1].start()], body[found[-1][1].end() :]
        ends = [at.start() for _, at in found[1:]] + [len(body)]
        self._fields = [
            _Field(
                name,
                DATATYPES[request.inputs[name].dtype],
                request.inputs[name].shape,
                at[0].translate(None, _NOT_PUNCTUATION),
                body[at.end() : end],
            )
            for (name, at), end in zip(found, ends, strict=True)
        ]
        if not _equal(self.read([body]), request.inputs):
            raise Misfit

    def read(self, bodies: list[bytes]) -> Tensors:
        """The inputs of bodies that have the prefix and the suffix, joined on their first axis."""
        between = slice(len(self.prefix), -len(self.suffix) or None)
        rests = [body[between] for body in bodies]
        inputs = {}
        for field in self._fields[:-1]:
            parts = [rest.partition(field.follower) for rest in rests]
            inputs[field.name] = field.read([part[0] for part in parts])
            rests = [part[2] for part in parts]
        inputs[self._fields[-1].name] = self._fields[-1].read(rests)
        return inputs


class BinaryStencil:
    """For requests with one and the same JSON, which the bytes of every input follow."""

    suffix = b""

    def __init__(self, codec: Codec[Body, Body], message: Body, request: Decoded) -> None:
        body, json_length = message
        if not request.inputs or not all(map(_is_numeric, request.inputs.values())):
            raise Misfit
        self.prefix, self._length = body[:json_length], len(body)
        start, random = len(self.prefix), np.random.default_rng(0)
        probe, trial = (self.prefix + random.bytes(len(body) - start) for _ in range(2))
        self._fields = []
        for name, array in codec.decode((probe, json_length)).inputs.items():
            at = probe.find(array.tobytes(), start)
            if at < 0 or at != probe.rfind(array.tobytes()):
                raise Misfit
            self._fields.append((name, slice(at, at + array.nbytes), array.dtype, array.shape[1:]))
        for each in (body, trial):
            if not _equal(self.read([each]), codec.decode((each, json_length)).inputs):
                raise Misfit

    def read(self, bodies: list[bytes]) -> Tensors:
        if {*map(len, bodies)} != {self._length}:
            raise Misfit
        table = np.frombuffer(b"".join(bodies), np.uint8).reshape(len(bodies), -1)
        return {
            name: table[:, columns].copy().view(dtype).reshape(-1, *row)
            for name, columns, dtype, row in self._fields
        }


class ReplyStencil:
    def __init__(self, codec: Codec[Body, Body], outputs: Tensors, form: object) -> None:
        """For outputs that are like these in type and shape."""
        if not all(map(_is_numeric, outputs.values())):
            raise Misfit
        random = np.random.default_rng(0)
        # The two differ in every number, so the trial shows up any that the probe did not find.
        probe, trial = (
            {name: _like(array, random, *span) for name, array in outputs.items()}
            for span in ((0.8, 1), (0.1, 0.7))
        )
        text, self._json_length = codec.encode(probe, form)
        self._layouts = {name: (array.dtype, array.shape) for name, array in outputs.items()}
        # An output is written flat, or nested, or as raw bytes, or not at all.
        found: list[tuple[int, int, str, Shape | None]] = []
        for name, array in probe.items():
            for shape in [None] if self._json_length else [(array.size,), array.shape]:
                (numbers,) = _numbers(array, 1, shape)
                if text.count(numbers) == 1:
                    found.append((text.index(numbers), len(numbers), name, shape))
                    break
        found.sort()
        ends = [0] + [start + length for start, length, _, _ in found]
        starts = [start for start, _, _, _ in found] + [len(text)]
        literals = (text[end:start] for end, start in zip(ends, starts, strict=True))
        self._template = b"%s".join(literal.replace(b"%", b"%%") for literal in literals)
        self._fields = [(name, shape) for _, _, name, shape in found]
        self.length = len(text)
        if not found or self.write(trial, 1) != [codec.encode(trial, form)]:
            raise Misfit

    def write(self, outputs: Tensors, count: int) -> list[Body]:
        """The replies to `count` requests, whose outputs are joined on their first axis."""
        for name, (dtype, shape) in self._layouts.items():
            array = outputs[name]
            if array.dtype != dtype or array.shape != (count * shape[0], *shape[1:]):
                raise Misfit
        template, json_length = self._template, self._json_length
        columns = [_numbers(outputs[name], count, shape) for name, shape in self._fields]
        return [(template % numbers, json_length) for numbers in zip(*columns, strict=True)]


def _input_at(found: re.Match[bytes], codec: Codec[Body, Body], request: Decoded) -> str | None:
    """The input that takes the numbers of this list in their order, while all else stays."""
    count = len(_NUMBER.findall(found[0]))
    # Twice, in case the first probe is what the list held already.
    for seed in (0, 1):
        probe = np.random.default_rng(seed).integers(1, 128, count)
        numbers = iter(probe)
        pieces = _NUMBER.split(found[0])
        probed = b"".join(b"%s%d" % (piece, next(numbers)) for piece in pieces[:-1]) + pieces[-1]
        body = found.string[: found.start()] + probed + found.string[found.end() :]
        try:
            other = codec.decode((body, None))
        except KilnError:
            return None
        for name, array in request.inputs.items():
            if array.size == count and not np.array_equal(array.ravel(), probe):
                expected = request.inputs | {name: probe.astype(array.dtype).reshape(array.shape)}
                if other.form == request.form and _equal(other.inputs, expected):
                    return name
    return None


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
