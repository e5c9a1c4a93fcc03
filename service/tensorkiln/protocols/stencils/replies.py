"""The stencil that writes the replies to many requests at once."""

import numpy as np
import orjson

from tensorkiln.protocols.codec import Body, HttpCodec
from tensorkiln.protocols.json_tensors import to_json
from tensorkiln.protocols.stencils.probing import MARK, Misfit, Tag, around, is_numeric, only_span
from tensorkiln.tensors import Array, Shape, Tensors


class ReplyStencil:
    def __init__(
        self, codec: HttpCodec, outputs: Tensors, form: object, tag: Tag | None = None
    ) -> None:
        """For outputs that are like these in type and shape."""
        if not all(map(is_numeric, outputs.values())):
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
                if span := only_span(text, _numbers(array, 1, shape)[0]):
                    holes[span] = name, shape
                    break
        if tag:
            # Tags differ in length, and so would the JSON before binary data.
            if self._json_length or not (span := only_span(text, MARK)):
                raise Misfit
            holes[span] = None
        self._fields = [holes[span] for span in sorted(holes)]
        literals = around(text, sorted(holes))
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
