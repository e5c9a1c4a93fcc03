"""Makes up inputs for a model that came with none. Everything here is seeded."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorkiln.formats.original import Hints
from tensorkiln.tensors import FLOATS, FREE, Array, Shape, Tensors, TensorSpec

Layout: TypeAlias = dict[str, Shape]
MaskKind: TypeAlias = Literal["left padding", "right padding", "holes"]
Kind: TypeAlias = Literal["normal", "unit", "negative", "large", "wide", "zeros", "ones"] | MaskKind

MASK_KINDS: tuple[Kind, ...] = ("left padding", "right padding", "holes")

_MOST_ELEMENTS = 2**20
# An input with no more elements than this may be a shape, a count or a scale, rather than data.
_FEW_ELEMENTS = 32
# Past 32 bits, as timestamps and hashed ids are: exporters take some integer ops through floats.
_WIDE_BITS = 34
_SCALES = {"large": 8, "wide": 32}
# What image, text and speech models tend to insist on when they declare a size free.
_USUAL_LENGTHS = (32, 64, 224, 512)
_WORDS = np.array(["1", "0", "7", "42", "the", "Quick fox", "naïve café", "東京", ""], object)
_NUMERALS = 4


class Generator:
    def __init__(self, specs: Sequence[TensorSpec], hints: Hints) -> None:
        self._specs = specs
        self._random = np.random.default_rng(0)
        self._table_sizes = hints.table_sizes
        self._dim_names = hints.dim_names
        self._weight_sizes = hints.likely_sizes

    @property
    def has_masks(self) -> bool:
        return any(map(self._may_be_mask, self._specs))

    @property
    def has_numbers(self) -> bool:
        """Whether some input holds integers that are neither indexes into a table nor a mask."""
        return any(
            spec.dtype.kind in "iu" and spec.name not in self._table_sizes and not is_mask(spec)
            for spec in self._specs
        )

    def layouts(
        self, rows: int, length: int, ranks: Sequence[int] = (2, 1, 3, 4)
    ) -> Iterator[Layout]:
        """Shapes to try, from the size that is asked for to sizes that a fussy model may take."""
        ranks = ranks if any(spec.shape is None for spec in self._specs) else (0,)
        seen: list[Layout] = []
        for first in (rows, 1, None):
            for other in (length, *_USUAL_LENGTHS, *self._weight_sizes, 1):
                for rank in ranks:
                    for style in ("distinct", "equal", "channels"):
                        layout = self._layout(first or other, other, rank, style)
                        if layout not in seen and (other == 1 or self._is_modest(layout)):
                            seen.append(layout)
                            yield layout

    def fill(self, layout: Layout, kind: Kind) -> Tensors:
        return {spec.name: self._values(spec, layout[spec.name], kind) for spec in self._specs}

    def _layout(self, rows: int, length: int, rank: int, style: str) -> Layout:
        named: dict[str, int] = {}
        layout = {}
        for spec in self._specs:
            shape = list((FREE,) * rank if spec.shape is None else spec.shape)
            for axis in (axis for axis, size in enumerate(shape) if size == FREE):
                if axis == 0:
                    size = rows
                elif style == "channels" and axis == 1 and len(shape) == 4:
                    size = 3
                else:
                    # Sizes that differ show up an optimization that takes two of them for one.
                    size = length + axis - 1 if style == "distinct" else length
                name = dict(enumerate(self._dim_names.get(spec.name, ()))).get(axis, "")
                shape[axis] = named.setdefault(name, size) if name.isidentifier() else size
            layout[spec.name] = tuple(shape)
        return layout

    def _is_modest(self, layout: Layout) -> bool:
        fixed = {spec.name: abs(math.prod(spec.shape or ())) for spec in self._specs}
        return all(math.prod(s) <= max(_MOST_ELEMENTS, 4 * fixed[n]) for n, s in layout.items())

    def _may_be_mask(self, spec: TensorSpec) -> bool:
        if spec.datatype == "BYTES" or spec.shape == () or self._table_sizes.get(spec.name, 0) > 2:
            return False
        if spec.datatype in FLOATS and not is_mask(spec):
            return len(self._specs) > 1 and spec.shape is not None and len(spec.shape) == 2
        return True

    def _values(self, spec: TensorSpec, shape: Shape, kind: Kind) -> Array:
        random = self._random
        values: object
        is_data = math.prod(shape) > _FEW_ELEMENTS
        # As in `_mask`: attending to nothing gives noise, and each runtime its own.
        kind = "ones" if kind == "zeros" and "attention_mask" in spec.name else kind
        if kind in MASK_KINDS and shape and self._may_be_mask(spec):
            values = self._mask(shape, kind)
        elif spec.datatype == "BYTES":
            values = random.choice(_WORDS if kind == "large" else _WORDS[:_NUMERALS], shape)
        elif kind in ("zeros", "ones"):
            values = np.full(shape, kind == "ones")
            # Normalizing a constant image gives nothing but rounding noise, magnified.
            if spec.datatype in FLOATS and is_data and not is_mask(spec):
                values = np.where(random.random(shape) < 0.5, values, random.normal(size=shape))
        elif spec.datatype in FLOATS and kind == "unit":
            values = random.random(shape)
        elif spec.datatype in FLOATS and kind == "negative":
            values = -2 * random.random(shape)
        elif spec.datatype in FLOATS:
            values = random.normal(scale=_SCALES.get(kind, 1), size=shape)
        elif spec.name in self._table_sizes and kind != "unit":
            most = 2 if spec.datatype == "BOOL" else np.iinfo(spec.dtype).max
            values = random.integers(min(self._table_sizes[spec.name], most), size=shape)
        elif spec.datatype == "BOOL" or is_mask(spec) or kind == "unit":
            values = self._mask(shape, "holes") if shape else random.integers(2)
        elif kind == "negative" and spec.dtype.kind == "i":
            values = -random.integers(1, 10, size=shape)
        elif kind == "wide" and is_data:
            limits = np.iinfo(spec.dtype)
            signs = random.choice((-1, 1) if limits.min else (1,), shape)
            sizes = 2 ** random.uniform(0, min(_WIDE_BITS, math.log2(limits.max)), shape)
            values = signs * sizes.astype(np.int64)
        else:
            values = random.integers(1, 100 if kind == "large" else 4, size=shape)
        return np.asarray(values, object if spec.datatype == "BYTES" else None).astype(spec.dtype)

    def _mask(self, shape: Shape, kind: Kind) -> Array:
        """Every row keeps a position: what a model gives for a row of padding is only noise."""
        length, rows = shape[-1], (*shape[:-1], 1)
        position = np.arange(length)
        if kind == "holes":
            kept = position == self._random.integers(max(length, 1), size=rows)
            return np.asarray(kept | (self._random.random(shape) < 0.6))
        right_padded = position < self._random.integers(1, max(length, 2), size=rows)
        return right_padded if kind == "right padding" else right_padded[..., ::-1]


def is_mask(spec: TensorSpec) -> bool:
    return "mask" in spec.name.lower()
