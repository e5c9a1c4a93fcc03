"""The walk through the graph."""

from collections import defaultdict
from dataclasses import replace

import onnx

from tensorkiln.compiler.rows import numbering, quantized, sizes
from tensorkiln.compiler.rows.facts import ROWS, Coupled, Fact, Size, broadcast
from tensorkiln.compiler.rows.moving import sliced_shape
from tensorkiln.compiler.rows.rules import rule_for
from tensorkiln.compiler.rows.shaping import SHAPING
from tensorkiln.compiler.rows.step import Step, constant_fact
from tensorkiln.formats.onnx import walk
from tensorkiln.tensors import FREE, Signature


def prove_independent(model: onnx.ModelProto, signature: Signature, *, aligned: bool) -> None:
    """Raise `Coupled` unless row i of every output depends on row i of the inputs alone.

    Optional inputs count as their defaults: a request that sends one is never merged. `aligned`
    assumes that inputs agree in the free sizes of each axis, as ids and their mask do.
    """
    facts = _given(model.graph, signature, aligned)
    opsets = walk.opsets_of(model)
    for node in model.graph.node:
        try:
            outputs = _follow(Step(node, opsets, facts))
        except Coupled as reason:
            raise Coupled(f"node {walk.describe(node)} {reason}") from None
        except (LookupError, ValueError, TypeError):
            raise Coupled(f"node {walk.describe(node)} has a form that no rule covers") from None
        facts.update(zip(filter(None, node.output), outputs, strict=True))
    for spec in signature.outputs:
        if culprit := facts[spec.name].placed_by:
            raise Coupled(f"node {culprit} makes an answer depend on its row's place in the batch")
        if (facts[spec.name].shape or ())[:1] != (ROWS,):
            raise Coupled(f"output {spec.name!r} does not have one row for each row of the inputs")


def _given(graph: onnx.GraphProto, signature: Signature, aligned: bool) -> dict[str, Fact]:
    facts = {weight.name: constant_fact(weight) for weight in graph.initializer}
    for sparse in graph.sparse_initializer:
        facts[sparse.values.name] = Fact(sparse.values.data_type, tuple(map(Size, sparse.dims)))
    shared: dict[int, Size] = defaultdict(Size.unknown)
    for spec in signature.required:
        if not spec.shape or spec.shape[0] != FREE:
            raise Coupled(f"input {spec.name!r} is {spec}, so it has no free first dimension")
        free = shared if aligned else defaultdict(Size.unknown)
        rest = (free[axis] if n == FREE else Size(n) for axis, n in enumerate(spec.shape[1:]))
        facts[spec.name] = Fact(onnx.helper.np_dtype_to_tensor_dtype(spec.dtype), (ROWS, *rest))
    for value in graph.input:
        facts.setdefault(value.name, Fact(0, None))
    return facts


def _follow(step: Step) -> list[Fact]:
    if known := sizes.evaluate(step) or numbering.start(step) or numbering.pick(step):
        return [known]
    if plain := quantized.as_plain(step):
        element_type = step.facts[plain.node.input[0]].element_type
        return [replace(output, element_type=element_type) for output in _follow(plain)]
    return [numbering.carry(step, output) for output in _outputs(step)]


def _outputs(step: Step) -> list[Fact]:
    node = step.node
    read = [step.facts[name] for name in walk.reads(node)]
    has_rows = any(fact.axis is not None for fact in read)
    # Only a shape argument, which comes last, may hold the number of rows.
    takes_shape = node.op_type == "Resize" or (
        node.op_type in SHAPING and node.op_type != "Flatten"
    )
    if any(fact.counts_rows for fact in (read[:-1] if takes_shape else read)):
        raise Coupled("computes with the number of rows")

    if not has_rows and not any(fact.counts_rows for fact in read):
        return _shared(step)
    if node.op_type in SHAPING:
        return [SHAPING[node.op_type](step)]
    if (rule := rule_for(node)) is None:
        raise Coupled("is not known to keep rows apart")
    if any(step.facts[name].axis is not None for name in rule.steering_inputs(node)):
        raise Coupled("is steered by the rows' values")
    return rule.apply(step)


def _shared(step: Step) -> list[Fact]:
    """The outputs of a node that no row reaches. Their shapes matter only to what reads them."""
    try:
        if step.node.op_type in SHAPING:
            return [SHAPING[step.node.op_type](step)]
        # Before opset 16, ONNX infers no shape for these two.
        if step.node.op_type in ("GreaterOrEqual", "LessOrEqual"):
            return [Fact(onnx.TensorProto.BOOL, broadcast([fact.sizes for fact in step.inputs]))]
        if step.node.op_type == "Slice":
            return [replace(step.inferred[0], shape=tuple(sliced_shape(step)))]
    except Coupled:
        pass
    return step.inferred
