"""Runs the unoptimized model, to record what every engine must answer."""

import threading
import time
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime

from tensorkiln.compiler.generate import MASK_KINDS, Generator, Kind
from tensorkiln.compiler.rows import is_steady
from tensorkiln.errors import InferenceFailed, InvalidModel
from tensorkiln.formats.onnx import Imported, walk
from tensorkiln.tensors import FLOATS, FREE, Shape, Signature, Tensors, TensorSpec

# Rows, the size of other free dimensions, and the kinds of value. The first also serves to warm up.
_PLAN: tuple[tuple[int, int, tuple[Kind, ...]], ...] = (
    (1, 8, ("normal", "zeros")),
    (3, 13, ("normal", *MASK_KINDS)),
    (2, 67, ("unit", "large")),
    (2, 1, ("ones",)),
)
# For a model that takes no random values, such as one whose input is a shape or a scale.
_MILD_KINDS: tuple[Kind, ...] = ("unit", "ones", "zeros")

_SAMPLES_SECONDS = 10
_SEARCH_SECONDS = 10
# Made-up inputs can send a Loop round for ever.
_LOOP_SECONDS = 3

_RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomUniform", "Sampling"}


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Tensors
    outputs: Tensors


@dataclass
class Trials:
    signature: Signature
    """With the output shapes that were seen, where the model's own word was wrong."""
    steady: bool
    cases: list[Case] = field(default_factory=list)
    samples: int = 0
    slowest: float = 0
    unverifiable: str | None = None
    """Why no engine can be compared with these cases."""


def run_trials(imported: Imported, samples: list[Tensors], *, generate: bool) -> Trials:
    runner = _Runner(imported)
    trials = runner.trials
    if generate:
        runner.run_generated()
    runner.run_samples(samples)
    if generate and trials.cases:
        runner.run_overrides()

    if not generate:
        trials.unverifiable = "the runtime crashed on generated inputs or while optimizing"
    elif random := _random_node(imported.model):
        trials.unverifiable = f"node {walk.describe(random)} is random, so no two runs agree"
    elif not trials.cases:
        if trials.steady and all(map(_is_plain, imported.signature.required)):
            raise InvalidModel(f"the model fails on inputs of its own shapes; {runner.failure}")
        trials.unverifiable = (
            f"no generated input ran ({runner.failure}); upload real ones as `samples`"
        )
    outputs = tuple(_as_seen(spec, trials.cases) for spec in imported.signature.outputs)
    trials.signature = Signature(inputs=imported.signature.inputs, outputs=outputs)
    return trials


class _Runner:
    def __init__(self, imported: Imported) -> None:
        self._imported = imported
        self._loops = any(node.op_type == "Loop" for node in walk.all_nodes(imported.model))
        self._wasted = 0.0
        self.trials = Trials(imported.signature, is_steady(imported.model, imported.signature))
        self.failure = "no shape was small enough to try"

    def run_generated(self) -> None:
        generator = Generator(self._imported.model, self._imported.signature)
        for rows, length, kinds in _PLAN:
            first, *others = (k for k in kinds if k not in MASK_KINDS or generator.has_masks)
            for layout in generator.layouts(rows, length):
                if self._wasted > _SEARCH_SECONDS:
                    return
                tries = dict.fromkeys((first, *_MILD_KINDS))
                if any(self._try(kind, generator.fill(layout, kind)) for kind in tries):
                    for kind in others:
                        self._try(kind, generator.fill(layout, kind))
                    break
            else:
                return

    def run_samples(self, samples: list[Tensors]) -> None:
        deadline = time.monotonic() + _SAMPLES_SECONDS
        for number, inputs in enumerate(samples, 1):
            if not self._try(f"sample {number}", inputs, generated=False):
                raise InvalidModel(f"samples does not run; {self.failure}")
            self.trials.samples = number
            if time.monotonic() > deadline:
                break

    def run_overrides(self) -> None:
        """An optimizer must not fold in a default that a request may replace."""
        random = np.random.default_rng(0)
        overrides = {
            spec.name: np.asarray(random.random(spec.shape) / 4, spec.dtype)
            for spec in self._imported.signature.inputs
            if spec.optional and not spec.unused and _is_plain(spec)
        }
        if overrides:
            self._try("other optional", self.trials.cases[0].inputs | overrides)

    def _try(self, label: str, inputs: Tensors, *, generated: bool = True) -> bool:
        options = onnxruntime.RunOptions()
        stop = threading.Timer(_LOOP_SECONDS, setattr, (options, "terminate", True))
        if self._loops and generated:
            stop.start()
        start = time.perf_counter()
        try:
            outputs = self._imported.reference.run(inputs, spread=True, options=options)
        except InferenceFailed as error:
            self._wasted += time.perf_counter() - start
            if not generated or not self.trials.cases:
                self.failure = str(error)
            return False
        finally:
            stop.cancel()
        if self.trials.cases:  # The first run also pays for setting up.
            self.trials.slowest = max(self.trials.slowest, time.perf_counter() - start)
        shapes = ", ".join(str(list(array.shape)) for array in list(inputs.values())[:4])
        self.trials.cases.append(Case(f"{label} inputs of shape {shapes}", inputs, outputs))
        return True


def _is_plain(spec: TensorSpec) -> bool:
    """Whether any values at all make a valid input."""
    return spec.datatype in FLOATS and spec.shape is not None and FREE not in spec.shape


def _random_node(model: onnx.ModelProto) -> onnx.NodeProto | None:
    nodes = list(walk.all_nodes(model))
    constants = {weight.name: weight for weight in model.graph.initializer}
    constants |= {n.output[0]: walk.attribute(n, "value") for n in nodes if n.op_type == "Constant"}
    for value in model.graph.input:
        constants.pop(value.name, None)
    for node in nodes:
        if node.op_type.removesuffix("Like") in _RANDOM_OPS:
            return node
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2])
            if training is None or onnx.numpy_helper.to_array(training).any():
                return node
    return None


def _as_seen(spec: TensorSpec, cases: list[Case]) -> TensorSpec:
    shape: Shape | None = spec.shape
    for seen in (case.outputs[spec.name].shape for case in cases):
        if shape is None or len(shape) != len(seen):
            shape = None
        else:
            shape = tuple(a if a == b else FREE for a, b in zip(shape, seen, strict=True))
    return spec.model_copy(update={"shape": shape})
