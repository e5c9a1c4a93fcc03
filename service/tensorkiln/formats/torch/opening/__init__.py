"""Makes an `Original` of an upload in each of PyTorch's formats."""

import re
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tensorkiln.documents import ORIGINAL_FILE
from tensorkiln.errors import InvalidModel
from tensorkiln.formats.original import Context, Found, Hints, Original
from tensorkiln.formats.stated import choose_outputs
from tensorkiln.formats.torch import effects
from tensorkiln.formats.torch.convert import Exporter
from tensorkiln.formats.torch.interface.ports import Port, with_stated
from tensorkiln.formats.torch.interface.survey import Survey
from tensorkiln.formats.torch.opening.prepared import Prepared
from tensorkiln.formats.torch.opening.program import prepare_program
from tensorkiln.formats.torch.opening.script import prepare_script
from tensorkiln.formats.torch.opening.trial_runner import TrialRunner
from tensorkiln.formats.torch.read import refusing
from tensorkiln.formats.torch.sketch import probe
from tensorkiln.runtimes import torch as runtime
from tensorkiln.runtimes.torch import TorchEngine
from tensorkiln.tensors import DATATYPES, FREE, Signature, TensorSpec

# A smaller model loses more by waking threads than it gains from them.
_SMALL_BYTES = 1 << 22
_LAYERS = re.compile(r"\w+::_?(conv|lstm|gru|rnn_).*")
_VARIES = "the number of its outputs depends on the inputs"


def open_original(found: Found, context: Context) -> Original:
    runtime.configure(context.cores if found.path.stat().st_size > _SMALL_BYTES else 1)
    is_program = found.parsed == "program"
    prepared = (prepare_program if is_program else prepare_script)(found, context)
    ports = with_stated(prepared.ports, context)
    with refusing("prepare the model"):
        engine = TorchEngine(prepared.model, prepared.interface, "cpu")
    runner = TrialRunner(engine, patient=bool(context.samples))

    survey = _survey(runner, ports, layered=any(map(_LAYERS.fullmatch, prepared.ops)))
    results = _results(survey, prepared)
    outputs = choose_outputs(context.options.output, results)
    engine.interface = replace(engine.interface, results=[*results], outputs=[*outputs])

    exporter = Exporter(engine, ports, lambda: _VARIES if runner.varies else prepared.blocker)
    asserted = prepared.asserted_sizes
    random = effects.random_node(prepared.ops)
    return Original(
        runtime=runtime.NAME,
        signature=Signature(inputs=survey.inputs, outputs=tuple(outputs.values())),
        engine=runner,
        hints=Hints(
            table_sizes={port.name: port.entries for port in ports if port.entries},
            dim_names=survey.dim_names,
            likely_sizes=[port.features for port in ports if port.features],
            examples=survey.examples,
        ),
        random=random,
        file=_save(prepared, engine, context.folder / ORIGINAL_FILE),
        watch=None if is_program else partial(probe.watch, found, context, engine),
        conversions=exporter.conversions(survey.inputs),
        refused=[] if asserted is None else [*survey.refusals(asserted)],
        advice=None if random else _advice(survey),
        precision=prepared.floats.lower(),
        has_gpu=runtime.has_gpu(),
    )


def _survey(runner: TrialRunner, ports: list[Port], layered: bool) -> Survey:
    """Where the number of results varies, try again with each list of them as one tensor."""
    engine, survey = runner.engine, Survey(runner.results, ports, layered)
    if len({tuple(results) for results in survey.results}) > 1:
        engine.interface = replace(engine.interface, stacked=True)
        if (stacked := Survey(runner.results, ports, layered)).examples:
            return stacked
        engine.interface = replace(engine.interface, stacked=False)
    return survey


def _results(survey: Survey, prepared: Prepared) -> dict[str, TensorSpec]:
    if survey.results:
        specs = [
            TensorSpec(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
            for name, array in survey.results[0].items()
        ]
    else:
        specs = prepared.declared_results()
    if not specs:
        raise InvalidModel("the method returns nothing; choose another with signature=")
    return {spec.name: spec for spec in specs}


def _save(prepared: Prepared, engine: TorchEngine, file: Path) -> Path:
    interface = msgspec.json.encode(engine.interface).decode()
    with refusing("save the model for serving"):
        prepared.save(file, {runtime.INTERFACE_FILE: interface})
    return file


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
