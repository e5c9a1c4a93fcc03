"""Runs an engine under ONNX Runtime's profiler: where each node runs, for how long, on what."""

import copy
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import onnx
import onnxruntime

from tensorkiln.compiler.trial import Case, Trials
from tensorkiln.documents import MODEL_FILE, Device
from tensorkiln.errors import InferenceFailed
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.graph import datatype_of
from tensorkiln.graph.sketch import Type
from tensorkiln.report import OpTime, Profile
from tensorkiln.runtimes import ort
from tensorkiln.tensors import FREE, Signature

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
    engine: ort.OrtEngine,
    model: onnx.ModelProto,
    folder: Path,
    device: Device,
    trials: Trials,
    *,
    steady: bool,
) -> Seen:
    """`engine` runs `model`, which is saved in `folder`. `steady`: no size depends on values."""
    # The first two runs show which sizes are free, and page the weights in. The last is timed.
    cases = [] if trials.unverifiable else [_most_unlike_first(trials.cases), *trials.cases[:1] * 2]
    if not cases and device == "cpu":
        return Seen()
    options = ort.session_options(engine.threads)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.enable_profiling = True
    options.profile_file_prefix = str(Path(tempfile.gettempdir(), "profile"))
    watched = copy.copy(engine)
    watched.session = session = ort.open_session(folder / MODEL_FILE, device, options)
    parts = session.get_provider_graph_assignment_info()
    providers = {node.name: part.ep_name for part in parts for node in part.get_nodes()}

    loops = any(node.op_type in ("Loop", "Scan") for node in walk.all_nodes(model))
    if not cases or not _run(watched, cases, _LOOP_SECONDS if loops else None):
        return Seen(providers)
    events = msgspec.json.decode(Path(session.end_profiling()).read_bytes(), type=list[_Event])
    start = max(event.ts for event in events if event.name == "model_run")
    kernels = [event for event in events if event.name.endswith(_KERNEL)]
    types = _types(model, kernels, steady and _covers_free_sizes(trials.signature, *cases[:2]))
    timed = [event for event in kernels if event.ts >= start]
    return Seen(providers, types, _profile(cases[-1].label, timed))


def _most_unlike_first(cases: list[Case]) -> Case:
    def differences(case: Case) -> tuple[int, int]:
        pairs = [(case.inputs.get(name, own), own) for name, own in cases[0].inputs.items()]
        sizes = (a != b for one, own in pairs for a, b in zip(one.shape, own.shape, strict=False))
        return sum(sizes), -sum(one.size for one, _ in pairs)

    return max(cases, key=differences)


def _covers_free_sizes(signature: Signature, one: Case, other: Case) -> bool:
    """Whether a size that is the same in both runs can be taken to be fixed."""
    return all(
        spec.shape is not None
        and all(
            size != FREE or one.inputs[spec.name].shape[axis] != other.inputs[spec.name].shape[axis]
            for axis, size in enumerate(spec.shape)
        )
        for spec in signature.required
        if spec.name in one.inputs
    )


def _run(engine: ort.OrtEngine, cases: list[Case], seconds: float | None) -> bool:
    options = onnxruntime.RunOptions()
    stop = threading.Timer(seconds or threading.TIMEOUT_MAX, setattr, (options, "terminate", True))
    stop.start()
    try:
        with suppress(InferenceFailed):
            for case in cases:
                engine.run(case.inputs, spread=True, options=options)
            return True
        return False
    finally:
        stop.cancel()


def _types(model: onnx.ModelProto, kernels: list[_Event], trust_sizes: bool) -> dict[str, Type]:
    outputs = {node.name: [name for name in node.output if name] for node in walk.all_nodes(model)}
    types: dict[str, Type] = {}
    for event in kernels:
        names, results = (
            outputs.get(event.name.removesuffix(_KERNEL), []),
            event.args.output_type_shape,
        )
        # The profiler leaves out results that are not tensors.
        for name, result in zip(names, results, strict=True) if len(names) == len(results) else ():
            ((element, shape),) = result.items()
            known = types.get(name, Type(None, shape)).shape
            sizes = None
            if known is not None and len(known) == len(shape):
                pairs = zip(known, shape, strict=True)
                sizes = tuple(a if a == b and trust_sizes else FREE for a, b in pairs)
            types[name] = Type(datatype_of(getattr(onnx.TensorProto, element.upper(), 0)), sizes)
    return types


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
