"""A quick engine that is trusted only with inputs like those that it was proven on.

OpenVINO and int8 turn NaN into numbers, clip what is out of range, and size some results their own
way. So a plain engine stands behind them, and answers whatever is unusual.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorkiln.documents import EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Cancel, Engine, is_near
from tensorkiln.runtimes.independence import Independence
from tensorkiln.tensors import Array, Shape, Signature, Tensors

MODEL_FILE, WEIGHTS_FILE = "backer.onnx", "backer.bin"

RowShapes: TypeAlias = tuple[tuple[str, Shape], ...]
"""Of the inputs, without their rows if those are independent."""

_REMEMBERED_SHAPES = 16384
# Of the calibrated range: how far past it a value may lie, and how much of it an input must use.
_SLACK, _LEAST_USE = 0.1, 1 / 32
# OpenVINO computes in 32 bits.
_LIMITS = {"f": float(np.finfo(np.float32).max), "i": np.iinfo(np.int32).max}


@dataclass
class _Proof:
    outputs: dict[str, Shape]
    """Likewise without independent rows."""
    ways: set[tuple[int | None, bool]]
    """Each number of rows, with `spread` or without, has kernels of its own to be checked."""


class Backed:
    def __init__(
        self, quick: Engine, plain: Engine, info: EngineInfo, signature: Signature
    ) -> None:
        self._quick, self._plain, self._info = quick, plain, info
        self._independence = Independence(info, signature)
        self._proven: dict[RowShapes, _Proof] = {}

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        if not all(array.size for array in inputs.values()):
            return self._plain.run(inputs, spread=spread, cancel=cancel)
        rows = self._independence.rows(inputs)
        usual = self._usual(inputs, rows or 1)
        if usual.all():
            return self._run_usual(inputs, rows, spread, cancel)
        if not usual.any():
            return self._plain.run(inputs, spread=spread, cancel=cancel)
        # Which engine answers a row must not depend on the rows beside it.
        quick = self._run_usual(_pick(inputs, usual), int(usual.sum()), False, cancel)
        plain = self._plain.run(_pick(inputs, ~usual), cancel=cancel)
        order = np.argsort(np.argsort(~usual, kind="stable"))
        return {name: np.concatenate([quick[name], plain[name]])[order] for name in quick}

    def _usual(self, inputs: Tensors, rows: int) -> Array:
        usual = np.ones(rows, bool)
        for name, array in inputs.items():
            if limit := _LIMITS.get(array.dtype.kind):
                flat = array.reshape(rows, -1)
                least, most = flat.min(axis=1), flat.max(axis=1)
                usual &= (least >= -limit) & (most <= limit)
                if name in self._info.input_ranges:
                    low, high = self._info.input_ranges[name]
                    slack = _SLACK * (high - low)
                    usual &= (least >= low - slack) & (most <= high + slack)
                    usual &= np.maximum(most, -least) >= _LEAST_USE * max(high, -low)
        return usual

    def _run_usual(
        self, inputs: Tensors, rows: int | None, spread: bool, cancel: Cancel | None
    ) -> Tensors:
        lead = (rows,) if rows else ()
        key = tuple((name, array.shape[len(lead) :]) for name, array in inputs.items())
        proof = self._proven.get(key)
        if proof and (rows, spread) in proof.ways:
            with suppress(InferenceFailed):
                outputs = self._quick.run(inputs, spread=spread, cancel=cancel)
                if all(outputs[name].shape == lead + own for name, own in proof.outputs.items()):
                    return outputs
            return self._plain.run(inputs, cancel=cancel)

        right = self._plain.run(_first(inputs, rows), cancel=cancel)
        with suppress(InferenceFailed):
            outputs = self._quick.run(inputs, spread=spread, cancel=cancel)
            first, limit = _first(outputs, rows), self._info.backed_to or 0
            if all(
                outputs[name].shape[: len(lead)] == lead and is_near(first[name], array, limit)
                for name, array in right.items()
            ):
                if len(self._proven) == _REMEMBERED_SHAPES:
                    self._proven.clear()
                shapes = {name: array.shape[len(lead) :] for name, array in right.items()}
                self._proven.setdefault(key, _Proof(shapes, set())).ways.add((rows, spread))
                return outputs
        return right if rows in (None, 1) else self._plain.run(inputs, cancel=cancel)


def _first(tensors: Tensors, rows: int | None) -> Tensors:
    """One row shows a fault of the engine as well as all do."""
    return _pick(tensors, slice(1)) if rows else tensors


def _pick(tensors: Tensors, rows: Array | slice) -> Tensors:
    return {name: array[rows] for name, array in tensors.items()}
