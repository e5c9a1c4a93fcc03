"""Runs an engine under ONNX Runtime's profiler: where each node runs, for how long, on what."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import onnx

from tensorkiln.compiler.inspection import sightings
from tensorkiln.compiler.trials.cases import Case, Trials
from tensorkiln.documents import EngineInfo
from tensorkiln.errors import InferenceFailed
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.interface import datatype_of
from tensorkiln.graph.sketch import Type
from tensorkiln.report import OpTime, Profile
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.engine import cancel_after

_SECONDS = 10
# The profiler keeps a record of each turn of each node, so a long loop would fill the memory.
_LOOP_SECONDS = 0.3
_KERNEL = "_kernel_time"


@dataclass(frozen=True)
class Seen:
    providers: dict[str, str] = field(default_factory=dict)
    """By node name."""
    types: dict[str, Type] = field(default_factory=dict)
    """By tensor name."""
    profile: Profile | None = None


class _Details(msgspec.Struct):
    op_name: str = ""
    provider: str = ""
    output_type_shape: list[dict[str, tuple[int, ...]]] = []


class _Event(msgspec.Struct):
    name: str
    ts: int
    dur: int
    """Both in microseconds."""
    args: _Details


def observe(
    model: onnx.ModelProto, folder: Path, info: EngineInfo, cores: int, trials: Trials
) -> Seen:
    """`model` is saved in `folder`."""
    # The first two runs show which sizes are free, and page the weights in. The last is timed.
    cases = [] if trials.unverifiable else [*sightings.cases_to_watch(trials), trials.cases[0]]
    if not cases and info.device == "cpu":
        return Seen()
    options = ort.session_options(cores)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.enable_profiling = True
    options.profile_file_prefix = str(Path(tempfile.gettempdir(), "profile"))
    watched = ort.OrtEngine(folder, info.device, cuda=dict(info.settings), options=options)
    session = watched.session
    parts = session.get_provider_graph_assignment_info()
    providers = {node.name: part.ep_name for part in parts for node in part.get_nodes()}

    loops = any(node.op_type in ("Loop", "Scan") for node in walk.all_nodes(model))
    if not cases or not _run(watched, cases, _LOOP_SECONDS if loops else _SECONDS):
        return Seen(providers)
    events = msgspec.json.decode(Path(session.end_profiling()).read_bytes(), type=list[_Event])
    start = max(event.ts for event in events if event.name == "model_run")
    kernels = [event for event in events if event.name.endswith(_KERNEL)]
    trust_sizes = info.steady and sightings.vary_every_free_size(trials)
    types = sightings.agree(_results(model, kernels), trust_sizes=trust_sizes)
    timed = [event for event in kernels if event.ts >= start]
    return Seen(providers, types, _profile(cases[-1].label, timed))


def _run(engine: ort.OrtEngine, cases: list[Case], seconds: float) -> bool:
    try:
        with cancel_after(seconds) as cancel:
            for case in cases:
                engine.run(case.inputs, spread=True, cancel=cancel)
    except InferenceFailed:
        return False
    return True


def _results(model: onnx.ModelProto, kernels: list[_Event]) -> Iterator[tuple[str, Type]]:
    outputs = {node.name: [name for name in node.output if name] for node in walk.all_nodes(model)}
    for event in kernels:
        names = outputs.get(event.name.removesuffix(_KERNEL), [])
        # The profiler leaves out results that are not tensors.
        if len(names) == len(event.args.output_type_shape):
            for name, result in zip(names, event.args.output_type_shape, strict=True):
                ((element, shape),) = result.items()
                yield name, Type(datatype_of(getattr(onnx.TensorProto, element.upper(), 0)), shape)


def _profile(label: str, kernels: list[_Event]) -> Profile:
    micros: Counter[tuple[str, str]] = Counter()
    calls = Counter((event.args.op_name, event.args.provider) for event in kernels)
    running: list[_Event] = []
    # Events are written as they end, so backwards a control-flow op comes before its body.
    for event in reversed(kernels):
        while running and event.ts < running[-1].ts:
            running.pop()
        micros[event.args.op_name, event.args.provider] += event.dur
        if running:
            micros[running[-1].args.op_name, running[-1].args.provider] -= event.dur
        if event.args.op_name in ("If", "Loop", "Scan"):
            running.append(event)
    return profile_of(label, micros, calls)


def profile_of(
    label: str, micros: Counter[tuple[str, str]], calls: Counter[tuple[str, str]]
) -> Profile:
    """Both are by op and provider."""
    total = micros.total()
    ops = [
        OpTime(
            op=op,
            provider=provider,
            calls=calls[op, provider],
            seconds=max(spent, 0) / 1e6,
            share=round(max(spent, 0) / max(total, 1), 4),
        )
        for (op, provider), spent in micros.most_common()
    ]
    return Profile(inputs=label, seconds=total / 1e6, ops=ops)
