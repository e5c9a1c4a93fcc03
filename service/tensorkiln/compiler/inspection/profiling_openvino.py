"""The graph that OpenVINO really runs, and the time that each of its ops takes."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnx

from tensorkiln.compiler.inspection.profiling import Seen, profile_of
from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.documents import EngineInfo
from tensorkiln.graph.sketch import Type
from tensorkiln.runtimes.guards import ALARM
from tensorkiln.runtimes.openvino import compile_model, read
from tensorkiln.tensors import FREE

_DATATYPES = {"f32": "FP32", "f16": "FP16", "bf16": "BF16", "boolean": "BOOL"}
_DATATYPES |= {"i8": "INT8", "u8": "UINT8", "i32": "INT32", "i64": "INT64"}


def observe(folder: Path, info: EngineInfo, trials: Trials) -> tuple[onnx.ModelProto, Seen]:
    """As an outline in ONNX's terms, which is what pictures and passes are made from."""
    source, output_names = read(folder)
    compiled = compile_model(source, info, 1, PERF_COUNT=True)
    request, case = compiled.create_infer_request(), trials.cases[0]
    # The counters give means, from which the first run and its packing of weights are taken out.
    request.infer(case.inputs)
    first = _mean_micros(compiled.get_runtime_model())
    request.infer(case.inputs)
    runtime_model = compiled.get_runtime_model()
    both = _mean_micros(runtime_model)

    model = onnx.ModelProto()
    graph, types = model.graph, dict[str, Type]()
    constants: set[str] = set()
    micros: Counter[tuple[str, str]] = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    ends = zip(runtime_model.get_results(), output_names, strict=True)
    names = {_tensor(result.input_value(0)): name for result, name in ends}
    starts = zip(runtime_model.get_parameters(), compiled.inputs, strict=True)
    names |= {_tensor(parameter.output(0)): given.any_name for parameter, given in starts}
    for op in runtime_model.get_ordered_ops():
        kind, own = op.get_rt_info()["layerType"].astype(str), op.friendly_name
        inputs, outputs = (
            [names.get(_tensor(port), _tensor(port)) for port in ports]
            for ports in (op.input_values(), op.outputs())
        )
        types |= {name: _type(port) for name, port in zip(outputs, op.outputs(), strict=True)}
        if kind == "Input":
            graph.input.add(name=outputs[0])
        elif kind == "Const":
            constants.update(outputs)
            graph.initializer.add(name=outputs[0], dims=types[outputs[0]].shape)
        elif kind != "Output":
            graph.node.add(name=own, op_type=kind, input=inputs, output=outputs)
            if constants.issuperset(inputs):
                constants.update(outputs)  # It ran once, when the model was compiled.
            elif own in first and own in both:
                micros[kind, info.provider] += max(2 * both[own] - first[own], 0)
                calls[kind, info.provider] += 1
        elif not inputs[0].startswith(ALARM):
            graph.output.add(name=inputs[0])
    return model, Seen({}, types, profile_of(case.label, micros, calls))


def _mean_micros(runtime_model: Any) -> dict[str, int]:
    ops = runtime_model.get_ops()
    texts = {op.friendly_name: op.get_rt_info()["execTimeMcs"].astype(str) for op in ops}
    return {name: int(text) for name, text in texts.items() if text.isdigit()}


def _tensor(port: Any) -> str:
    return f"{port.get_node().friendly_name}:{port.get_index()}"


def _type(port: Any) -> Type:
    shape = port.get_partial_shape()
    sizes = [size.get_length() if size.is_static else FREE for size in shape]
    return Type(_DATATYPES.get(port.get_element_type().get_type_name()), tuple(sizes))
