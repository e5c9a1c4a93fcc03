"""Tries each route from a framework to ONNX, and keeps the first that gives the same answers."""

import tempfile
from dataclasses import replace
from pathlib import Path

import onnx

from tensorkiln.compiler.trials.cases import Trials
from tensorkiln.compiler.trials.judge import judge, missed_refusal
from tensorkiln.documents import Options
from tensorkiln.formats.onnx import walk
from tensorkiln.formats.onnx.imported import Imported, import_onnx
from tensorkiln.formats.original import Context, Conversion, Original, Unconvertible
from tensorkiln.report import Candidate, Report
from tensorkiln.runtimes import ort
from tensorkiln.tensors import FREE, Signature


def convert(
    original: Original, trials: Trials, context: Context, report: Report, *, crashed: bool
) -> tuple[Imported | None, Trials]:
    """The ONNX model and the trials as it takes them. If no route holds, the report says why."""
    for conversion in original.conversions:
        candidate = Candidate(name=conversion.name, runtime=ort.NAME, precision=original.precision)
        try:
            if crashed:
                raise Unconvertible("converting crashed")
            imported = _import(conversion, original.runtime, trials, context)
            fitted = trials.fitted_to(_served_signature(trials.signature, imported.signature))
            judgement = judge(imported.reference, fitted.cases)
            if judgement.fault:
                candidate.error = judgement.error
                raise Unconvertible(f"the converted model's {judgement.fault}")
            if fault := missed_refusal(imported.reference, fitted.refused):
                raise Unconvertible(f"the converted model {fault}")
            return replace(imported, signature=fitted.signature), fitted
        # Converters fail in every way there is, and the framework can still serve the model.
        except Exception as error:
            candidate.rejected = ort.explain(error)
        report.candidates.append(candidate)
    return None, trials


def _import(conversion: Conversion, runtime: str, trials: Trials, context: Context) -> Imported:
    folder = Path(tempfile.mkdtemp(dir=context.folder))
    path = conversion.convert(folder, trials.signature, [case.inputs for case in trials.cases])
    model = onnx.load(path, format="protobuf", load_external_data=False)
    _declare(model, trials.signature)
    files = {str(each.relative_to(folder)): each for each in folder.rglob("*") if each.is_file()}
    options = Options(output=[spec.name for spec in trials.signature.outputs])
    name, context = str(path.relative_to(folder)), replace(context, options=options)
    return import_onnx(model, name, files, context, converted_from=runtime)


def _declare(model: onnx.ModelProto, signature: Signature) -> None:
    """Make the model take what the original takes. Exporters declare the sizes that they saw."""
    specs = {spec.name: spec for spec in signature.inputs}
    for value in model.graph.input:
        optional = value.type.HasField("optional_type")
        declared = value.type.optional_type.elem_type if optional else value.type
        if value.name in specs and declared.HasField("tensor_type"):
            shape = specs[value.name].shape
            sizes = None if shape is None else [None if size == FREE else size for size in shape]
            element = declared.tensor_type.elem_type
            declared.CopyFrom(onnx.helper.make_tensor_type_proto(element, sizes))
    for loop in (node for node in walk.all_nodes(model) if node.op_type == "Loop"):
        ends = walk.attribute(loop, "body").input
        # The runtime insists on a shape for the counter and the condition.
        for value in ends[:2]:
            value.type.tensor_type.shape.SetInParent()
        walk.forget_shapes(ends[2:])
    for graph in walk.all_graphs(model):
        walk.forget_shapes(graph.output)


def _served_signature(original: Signature, converted: Signature) -> Signature:
    taken = {spec.name: spec for spec in converted.inputs if not spec.unused}
    inputs = []
    for spec in original.inputs:
        own = taken.pop(spec.name, None)
        if spec.optional and not spec.unused and not (own and own.optional):
            raise Unconvertible(f"the converted model cannot leave out or replace {spec.name!r}")
        # An input that the converter dropped was varied in the trials, which shows if it mattered.
        inputs.append(spec if own else spec.model_copy(update={"optional": True, "unused": True}))
    if extra := [name for name, spec in taken.items() if not spec.optional]:
        raise Unconvertible(f"the converted model needs the further input {extra[0]!r}")
    outputs = [
        spec.model_copy(update={"shape": own.shape}) if spec.shape is None else spec
        for spec, own in zip(original.outputs, converted.outputs, strict=True)
    ]
    return Signature(inputs=tuple(inputs), outputs=tuple(outputs))
