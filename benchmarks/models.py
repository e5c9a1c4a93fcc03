"""The models under test, their inputs, and the answers that bare ONNX Runtime gives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks import networks, samples
from benchmarks.machine import CACHE
from benchmarks.samples import Tensors

TOKENS = 32


class Load(Protocol):
    """What it takes to put a served model under load and to check its answers."""

    @property
    def name(self) -> str: ...
    @property
    def cases(self) -> list[tuple[Tensors, Tensors]]: ...
    @property
    def tolerance(self) -> float | None: ...
    def feed(self) -> Tensors: ...


@dataclass(frozen=True)
class Model:
    name: str
    build: Callable[[], bytes]
    inputs: Callable[[np.random.Generator, int], Tensors]
    # Enough to keep every core busy and let a server fill its batches.
    connections: int
    tolerance: float | None = None
    # How many inputs a load takes in turn, where the cost depends on their values or lengths.
    feeds: int = 1

    @cached_property
    def path(self) -> Path:
        path = CACHE / "models" / f"{self.name}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_bytes(self.build())
            partial.rename(path)
        return path

    def feed(self, rows: int = 1, seed: int = 0) -> Tensors:
        return self.inputs(np.random.default_rng(seed), rows)

    def session(self, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])

    @cached_property
    def cases(self) -> list[tuple[Tensors, Tensors]]:
        """Distinct one-row requests, each with its right answer."""
        session = self.session(threads=1)
        names = [output.name for output in session.get_outputs()]
        feeds = [self.feed(seed=seed) for seed in range(4)]
        return [(feed, dict(zip(names, session.run(names, feed), strict=True))) for feed in feeds]


def floats(*shape: int) -> Callable[[np.random.Generator, int], Tensors]:
    return lambda random, rows: {"x": random.standard_normal((rows, *shape), np.float32)}


def _minilm() -> bytes:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).read_bytes()


def _resnet50() -> bytes:
    return networks.resnet50(Path(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")))


MLP = Model("mlp", networks.mlp, floats(32), connections=64)
MINILM = Model("minilm", _minilm, partial(samples.sentences, length=TOKENS), connections=64)
RESNET50 = Model("resnet50", _resnet50, samples.photos, connections=8)
POOL = Model("pool", networks.pool, floats(3, 224, 224), connections=8)
MODELS = [MLP, MINILM, RESNET50]
