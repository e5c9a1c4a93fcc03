"""Makes an `Original` of a PyTorch upload."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from tensorkiln.documents import ORIGINAL_FILE
from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Conversion, Found, Hints, Original, Unconvertible
from tensorkiln.formats.stated import no_such_output
from tensorkiln.formats.torch import effects
from tensorkiln.formats.torch.convert import Exporter
from tensorkiln.formats.torch.interface.ports import informed
from tensorkiln.formats.torch.interface.survey import Survey
from tensorkiln.formats.torch.opening.program import open_program
from tensorkiln.formats.torch.opening.script import open_script
from tensorkiln.formats.torch.read import refusing
from tensorkiln.formats.torch.sketch import probe
from tensorkiln.runtimes import torch as runtime
from tensorkiln.runtimes.torch import OtherResults, TorchEngine
from tensorkiln.tensors import DATATYPES, FREE, Signature, Tensors, TensorSpec

# A smaller model loses more by waking threads than it gains from them.
_SMALL_BYTES = 1 << 22
_LAYERS = re.compile(r"\w+::_?(conv|lstm|gru|rnn_).*")


def open_original(found: Found, context: Context) -> Original:
    runtime.configure(context.cores if found.path.stat().st_size > _SMALL_BYTES else 1)
    subject = (open_program if found.parsed == "program" else open_script)(found, context)
    ports = informed(subject.ports, context)
    layered = any(map(_LAYERS.fullmatch, subject.ops))
    with refusing("prepare the model"):
        engine = TorchEngine(subject.model, subject.interface, "cpu")
    tried = _Impatient(engine, patient=bool(context.samples))

    survey = Survey(tried.results, ports, layered)
    if len({tuple(results) for results in survey.results}) > 1:
        engine.interface = msgspec.structs.replace(engine.interface, stacked=True)
        stacked = Survey(tried.results, ports, layered)
        engine.interface = engine.interface if stacked.examples else subject.interface
        survey = stacked if stacked.examples else survey
    results = _specs_of(survey.results[0]) if survey.results else subject.declared_results()
    outputs = _choose(results, context.options.output)
    engine.interface = msgspec.structs.replace(
        engine.interface,
        results=[spec.name for spec in results],
        outputs=[spec.name for spec in outputs],
    )

    def save() -> Path:
        interface = msgspec.json.encode(engine.interface).decode()
        with refusing("save the model for serving"):
            subject.save(context.folder / ORIGINAL_FILE, {runtime.INTERFACE_FILE: interface})
        return context.folder / ORIGINAL_FILE

    def blocker() -> str | None:
        return (
            "the number of its outputs depends on the inputs" if tried.varies else subject.blocker
        )

    random = effects.random_op(sorted(subject.ops))
    conversions = Exporter(engine, ports).conversions(survey.inputs)
    return Original(
        runtime=runtime.NAME,
        signature=Signature(inputs=survey.inputs, outputs=outputs),
        engine=tried,
        hints=Hints(
            table_sizes={port.name: port.entries for port in ports if port.entries},
            dim_names=survey.dim_names,
            likely_sizes=[port.features for port in ports if port.features],
            examples=survey.examples,
        ),
        random=random,
        file=save(),
        watch=partial(probe.watch, found, context, engine) if subject.interface.method else None,
        conversions=[_unless(blocker, conversion) for conversion in conversions],
        advice=None if random else _advice(survey),
        precision=subject.floats.lower(),
        has_gpu=runtime.has_gpu(),
    )


class _Impatient:
    """Made-up inputs can send a loop round for ever, so none gets much longer than others took."""

    def __init__(self, engine: TorchEngine, *, patient: bool) -> None:
        self.varies = False
        self._engine = engine
        self._least = 15.0 if patient else 0.5
        engine.loop_seconds = max(self._least, 5)

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        try:
            return self._timed(self._engine.run, inputs)
        except OtherResults:
            self.varies = True
            raise

    def results(self, inputs: Tensors) -> Tensors:
        return self._timed(self._engine.results, inputs)

    def _timed(self, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        start = time.perf_counter()
        results = run(inputs)
        self._least = max(self._least, 10 * (time.perf_counter() - start))
        self._engine.loop_seconds = self._least
        return results


def _unless(blocker: Callable[[], str | None], conversion: Conversion) -> Conversion:
    def convert(folder: Path, signature: Signature, cases: Sequence[Tensors]) -> Path:
        if reason := blocker():
            raise Unconvertible(reason)
        return conversion.convert(folder, signature, cases)

    return replace(conversion, convert=convert)


def _specs_of(results: Tensors) -> list[TensorSpec]:
    return [
        TensorSpec(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        for name, array in results.items()
    ]


def _choose(results: list[TensorSpec], names: list[str]) -> tuple[TensorSpec, ...]:
    specs = {spec.name: spec for spec in results}
    if not specs:
        raise InvalidModel("the method returns nothing; choose another with signature=")
    for name in names:
        if name not in specs:
            raise no_such_output(name, specs)
    return tuple(specs[name] for name in names or specs)


def _advice(survey: Survey) -> str | None:
    example = next(iter(survey.examples), {})
    statements = []
    for spec in survey.inputs:
        if spec.shape is None and not spec.optional:
            shape = (FREE, *example[spec.name].shape[1:]) if example else (FREE, 8)
            statements.append(f"input={spec.name}:{spec.datatype}:{'x'.join(map(str, shape))}")
    if not statements:
        return None
    return (
        "The file states no shapes, so it is served at any rank. Stating them may get it compiled: "
        f"upload with `samples`, or with your own types and sizes in {'&'.join(statements)}"
    )
