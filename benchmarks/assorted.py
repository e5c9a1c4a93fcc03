"""Models of kinds that the compiler was not tuned on. All but MiniLM are built here."""

from dataclasses import replace
from typing import Any

import numpy as np
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from benchmarks.models import MINILM, Model, Tensors, floats
from benchmarks.networks import Network
from benchmarks.samples import sentences

_FEATURES, _CLASSES = 32, 10
_STEPS, _HIDDEN = 64, 128
_WIDTH, _HEADS, _BLOCKS = 192, 3, 12
_LARGE_VALUES = 12_500_000


class _RandomNetwork(Network):
    def __init__(self) -> None:
        super().__init__({})
        self._random = np.random.default_rng(0)

    def constant(self, value: Any) -> str:
        name = f"constant_{len(self.weights)}"
        self.weights[name] = np.asarray(value)
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) * 0.05)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.add("MatMul", x, self.weight(inputs, outputs))
        return self.add("Add", product, self.weight(outputs))

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, self.constant(shape))

    def norm(self, x: str) -> str:
        scale = self.constant(np.ones(_WIDTH, np.float32))
        return self.add("LayerNormalization", x, scale, self.weight(_WIDTH))

    def gelu(self, x: str) -> str:
        root, one, half = (self.constant(np.float32(each)) for each in (2**0.5, 1, 0.5))
        gate = self.add("Add", self.add("Erf", self.add("Div", x, root)), one)
        return self.add("Mul", self.add("Mul", x, gate), half)

    def attention(self, x: str) -> str:
        def heads(*order: int) -> str:
            split = self.reshape(self.linear(x, _WIDTH, _WIDTH), 0, 0, _HEADS, _WIDTH // _HEADS)
            return self.add("Transpose", split, perm=order)

        scores = self.add("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1))
        scores = self.add("Div", scores, self.constant(np.float32((_WIDTH // _HEADS) ** 0.5)))
        mixed = self.add("MatMul", self.add("Softmax", scores, axis=-1), heads(0, 2, 1, 3))
        joined = self.reshape(self.add("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, _WIDTH)
        return self.linear(joined, _WIDTH, _WIDTH)


def _vit() -> bytes:
    """ViT-Tiny/16, with the mean of the patches in place of a class token."""
    net = _RandomNetwork()
    x = net.add("Conv", "x", net.weight(_WIDTH, 3, 16, 16), strides=[16, 16])
    x = net.add("Transpose", net.reshape(x, 0, _WIDTH, 196), perm=[0, 2, 1])
    x = net.add("Add", x, net.weight(196, _WIDTH))
    for _ in range(_BLOCKS):
        x = net.add("Add", x, net.attention(net.norm(x)))
        inner = net.gelu(net.linear(net.norm(x), _WIDTH, 4 * _WIDTH))
        x = net.add("Add", x, net.linear(inner, 4 * _WIDTH, _WIDTH))
    net.linear(net.add("ReduceMean", net.norm(x), axes=[1], keepdims=0), _WIDTH, _CLASSES)
    return net.serialize("vit", [3, 224, 224], _CLASSES)


def _lstm() -> bytes:
    net = _RandomNetwork()
    x = net.add("Transpose", "x", perm=[1, 0, 2])
    for width in (_FEATURES, _HIDDEN):
        weights = (net.weight(1, 4 * _HIDDEN, size) for size in (width, _HIDDEN))
        x = net.add("LSTM", x, *weights, net.weight(1, 8 * _HIDDEN), hidden_size=_HIDDEN)
        x = net.add("Squeeze", x, net.constant([1]))
    net.linear(net.add("Gather", x, net.constant(-1)), _HIDDEN, _CLASSES)
    return net.serialize("lstm", [_STEPS, _FEATURES], _CLASSES)


def _large() -> bytes:
    net = _RandomNetwork()
    net.add("Tile", "x", net.constant([1, _LARGE_VALUES // _FEATURES]))
    return net.serialize("large", [_FEATURES], _LARGE_VALUES)


def _forest() -> bytes:
    forest = RandomForestRegressor(100, max_depth=10, random_state=0)
    forest.fit(*make_friedman1(1000, _FEATURES, random_state=0))
    return _converted(forest, FloatTensorType([None, _FEATURES]))


def _words() -> bytes:
    random = np.random.default_rng(0)
    # Lowering case needs a locale that not every machine has.
    scorer = make_pipeline(TfidfVectorizer(lowercase=False), Ridge())
    scorer.fit(_texts(random, 1000)["x"].ravel(), random.random(1000))
    return _converted(scorer, StringTensorType([None, 1]))


def _converted(estimator: Any, row: Any) -> bytes:
    return bytes(to_onnx(estimator, initial_types=[("x", row)]).SerializeToString())


def _fractions(random: np.random.Generator, rows: int) -> Tensors:
    return {"x": random.random((rows, _FEATURES), np.float32)}


def _texts(random: np.random.Generator, rows: int) -> Tensors:
    numbers = random.integers(2000, size=(rows, 20))
    return {"x": np.array([[" ".join(f"word{n}" for n in row)] for row in numbers], object)}


def _tokens_of_any_length(random: np.random.Generator, rows: int) -> Tensors:
    return sentences(random, rows, int(random.integers(8, 129)))


FOREST = Model("forest", _forest, _fractions, connections=64, feeds=16)
VIT = Model("vit", _vit, floats(3, 224, 224), connections=8)
LSTM = Model("lstm", _lstm, floats(_STEPS, _FEATURES), connections=64)
MIXED_TEXT = replace(MINILM, inputs=_tokens_of_any_length, connections=16, feeds=16)
LARGE = Model("large", _large, floats(_FEATURES), connections=2)
WORDS = Model("words", _words, _texts, connections=64)
