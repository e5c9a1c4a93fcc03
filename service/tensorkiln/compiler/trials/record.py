"""Runs the original, to record what every engine must answer."""

import math
import time
from collections.abc import Iterator
from functools import reduce

import numpy as np

from tensorkiln.compiler.trials.cases import Case, Trials, common_shape, shapes_of
from tensorkiln.compiler.trials.compare import worst_difference
from tensorkiln.compiler.trials.generate import MASK_KINDS, Generator, Kind, Layout
from tensorkiln.errors import InferenceFailed, InvalidModel, StatefulModel
from tensorkiln.formats.original import Original
from tensorkiln.tensors import DATATYPES, Signature, Tensors, TensorSpec, copied

# Rows, the size of other free dimensions, and the kinds of value.
_PLAN: tuple[tuple[int, int, tuple[Kind, ...]], ...] = (
    (1, 8, ("normal", "zeros", "negative")),
    (3, 13, ("normal", *MASK_KINDS)),
    (2, 67, ("unit", "large")),
    (2, 1, ("ones",)),
)
# For a model that takes no random values, such as one whose input is a shape or a scale.
_MILD_KINDS: tuple[Kind, ...] = ("unit", "ones", "zeros")

_MANY_ROWS, _SMALL_ROW, _MANY_ROWS_BYTES = 129, 64, 64 << 20
# A length past most models' limits, tried only on those that are quick.
_LONG, _QUICK_SECONDS = 1100, 0.05

_SAMPLES_SECONDS, _SAMPLES_BYTES = 10, 1 << 30
_SEARCH_SECONDS = 10
# Where inputs that run are already known, other shapes are only a bonus.
_BONUS_SECONDS = 1


def run_trials(original: Original, samples: list[Tensors], *, generate: bool) -> Trials:
    recorder = _Recorder(original)
    trials = recorder.trials
    if generate:
        recorder.run_generated()
    recorder.run_samples(samples)
    inputs = original.signature.inputs
    if generate and trials.cases:
        recorder.run_overrides()
        if original.imported is None:
            recorder.run_long()
            inputs = tuple(map(recorder.with_bounds, inputs))

    if not generate:
        trials.unverifiable = "the model crashed on generated inputs; upload real ones as `samples`"
    elif original.random:
        trials.unverifiable = f"{original.random} is random, so no two runs agree"
    elif not trials.cases:
        trials.unverifiable = (
            f"no generated input ran ({trials.failure}); upload real ones as `samples`"
        )
    elif original.imported is None:
        _require_same_answer_twice(original, trials.cases[0])
    outputs = tuple(_as_seen(spec, trials.cases) for spec in original.signature.outputs)
    trials.signature = Signature(inputs=inputs, outputs=outputs)
    return trials


class _Recorder:
    def __init__(self, original: Original) -> None:
        self._original = original
        self._generator = Generator(original.signature.required, original.hints)
        self._wasted = 0.0
        self._patience = _BONUS_SECONDS if original.hints.examples else _SEARCH_SECONDS
        reference = "onnx" if original.imported else original.runtime
        self.trials = Trials(reference, original.signature, refused=[*original.refused])

    def run_generated(self) -> None:
        generator = self._generator
        for rows, length, kinds in _PLAN:
            kinds = tuple(kind for kind in kinds if kind not in MASK_KINDS or generator.has_masks)
            if not self._search(generator.layouts(rows, length), kinds) and not self.trials.cases:
                break
        if any(spec.shape is None for spec in self._original.signature.required):
            for rank in (1, 3, 4):
                self._search(generator.layouts(3, 5, [rank]), ("normal",))
        masks = MASK_KINDS if generator.has_masks and self._wasted > self._patience else ()
        for example in self._original.hints.examples:
            if self._try("example", example) and example.keys() >= self._required:
                layout = {name: array.shape for name, array in example.items()}
                # A lone integer is often a setting, such as a sample rate, that few values suit.
                settings = {n: a for n, a in example.items() if not a.ndim and a.dtype.kind == "i"}
                for kind in ("normal", "unit", *masks):
                    self._try(kind, example | generator.fill(layout, kind) | settings)
        if self.trials.cases and (generator.has_numbers or not self._original.imported):
            self._run_many_rows()

    def _run_many_rows(self) -> None:
        """A few rows of a few numbers are too few values to tell two computations apart."""
        first, specs = self.trials.cases[0], self._original.signature.required
        layout = {spec.name: first.inputs[spec.name].shape for spec in specs}
        # Small rows may have large answers, all of which are kept.
        rows = min(_MANY_ROWS, max(1, _MANY_ROWS_BYTES // max(1, first.nbytes)))
        if all(math.prod(shape[1:]) <= _SMALL_ROW for shape in layout.values()):
            for spec in specs:
                taller = (rows, *layout[spec.name][1:])
                if layout[spec.name] and spec.admits(taller):
                    layout[spec.name] = taller
            for kind in ("normal", "large", "negative", "wide"):
                self._try(kind, self._generator.fill(layout, kind))

    def run_samples(self, samples: list[Tensors]) -> None:
        deadline, room = time.monotonic() + _SAMPLES_SECONDS, _SAMPLES_BYTES
        for number, inputs in enumerate(samples, 1):
            # The user's own inputs are given all the time that they need.
            if not self._try(f"sample {number}", inputs, real=True):
                raise InvalidModel(f"samples does not run; {self.trials.failure}")
            room -= self.trials.cases[-1].nbytes
            if time.monotonic() > deadline or room < 0:
                break

    def run_overrides(self) -> None:
        """An optimizer or a converter must not fold in a default that a request may replace."""
        specs = [s for s in self._original.signature.inputs if s.optional and not s.unused]
        if not specs:
            return
        generator, base = Generator(specs, self._original.hints), self.trials.cases[0].inputs
        like = next((array.shape for array in base.values()), ())
        layout = {
            spec.name: like if spec.admits(like) else tuple(abs(size) for size in spec.shape or ())
            for spec in specs
        }
        self._try("other optional", base | generator.fill(layout, "unit"))

    def run_long(self) -> None:
        """Exporters drop a model's assertion on its greatest length."""
        first, layout = self.trials.cases[0].inputs, {}
        for spec in self._original.signature.required:
            shape = first[spec.name].shape
            # Only a second axis that has been seen to vary: a guess may call a fixed one free.
            lengths = {case.inputs[spec.name].shape[1:2] for case in self.trials.cases}
            is_sequence = len(shape) in (2, 3) and len(lengths - {()}) > 2
            layout[spec.name] = (shape[0], _LONG, *shape[2:]) if is_sequence else shape
        if self.trials.slowest < _QUICK_SECONDS and any(_LONG in s for s in layout.values()):
            inputs = first | self._generator.fill(layout, "normal")
            if not self._try("long", inputs):
                self.trials.refused.append(inputs)

    def with_bounds(self, spec: TensorSpec) -> TensorSpec:
        base = self.trials.cases[0].inputs
        is_ids = spec.name in self._original.hints.table_sizes and spec.dtype.kind == "i"
        if not is_ids or spec.name not in base:
            return spec
        runs = self._try("negative id", base | {spec.name: np.full_like(base[spec.name], -1)})
        return spec.model_copy(update={"natural": not runs})

    @property
    def _required(self) -> set[str]:
        return {spec.name for spec in self._original.signature.required}

    def _search(self, layouts: Iterator[Layout], kinds: tuple[Kind, ...]) -> bool:
        """Run each kind of value on the first layout that the model takes."""
        fill = self._generator.fill
        for layout in layouts:
            if self._wasted > self._patience:
                break
            tries = dict.fromkeys((kinds[0], *_MILD_KINDS))
            if any(self._try(kind, fill(layout, kind)) for kind in tries):
                for kind in kinds[1:]:
                    self._try(kind, fill(layout, kind))
                return True
        return False

    def _try(self, label: str, inputs: Tensors, *, real: bool = False) -> bool:
        original, trials = self._original, self.trials
        engine = original.imported.reference if real and original.imported else original.engine
        start = time.perf_counter()
        try:
            outputs = engine.run(copied(inputs), spread=True)
        except InferenceFailed as error:
            self._wasted += time.perf_counter() - start
            if real or not trials.cases:
                trials.failure = str(error)
            return False
        if trials.cases:  # The first run also pays for setting up.
            trials.slowest = max(trials.slowest, time.perf_counter() - start)
        label = f"{label} inputs of shape {shapes_of(inputs)}"
        trials.cases.append(Case(label, inputs, outputs, real))
        return True


def _require_same_answer_twice(original: Original, case: Case) -> None:
    """Catches state that the format's own check did not find."""
    again = original.engine.run(copied(case.inputs), spread=True)
    if not (difference := worst_difference([again], [case.outputs])).acceptable:
        raise StatefulModel(
            f"the model answers the same inputs differently after other calls ({difference}); "
            "export it with its state as inputs and outputs"
        )


def _as_seen(spec: TensorSpec, cases: list[Case]) -> TensorSpec:
    seen = (case.outputs[spec.name].shape for case in cases)
    shape = reduce(common_shape, seen, spec.shape)
    datatype = DATATYPES[cases[0].outputs[spec.name].dtype] if cases else spec.datatype
    return spec.model_copy(update={"shape": shape, "datatype": datatype})
