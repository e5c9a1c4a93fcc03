"""Follows row numbers, which exporters use to say "this row of the mask": mask[arange(N), ...].

A tensor made from row numbers differs with a row's place in the batch, so it may not reach an
output. There is one way back: to pick, for each row, from that very row.
"""

from dataclasses import replace

import onnx

from tensorkiln.compiler.rows.facts import ONE, ROWS, ZERO, Coupled, Fact, Numbering, Size
from tensorkiln.compiler.rows.step import Step

_KEEPS_VALUES = {"Unsqueeze", "Squeeze", "Expand", "Reshape", "Flatten", "Transpose"}
_ROW_NUMBERS = Numbering(stride=ONE, below=ONE)


def start(step: Step) -> Fact | None:
    """The output of a Range from 0 to a size, which may be the number of rows."""
    if step.node.op_type != "Range":
        return None
    first, end, delta = map(_scalar, step.inputs)
    if (first, delta) != (ZERO, ONE) or end is None or not end.is_natural:
        return None
    fact = Fact(step.inputs[0].element_type, (end,))
    if not end.has_rows:
        return replace(fact, numbering=Numbering(stride=ZERO, below=end))
    return replace(fact, numbering=_ROW_NUMBERS, placed_by=step.name) if end == ROWS else None


def pick(step: Step) -> Fact | None:
    """The output of a Gather or GatherND by which each row reads from itself."""
    if step.node.op_type not in ("Gather", "GatherND") or not step.inputs[1].placed_by:
        return None
    data, indexes = step.inputs
    numbering = indexes.numbering
    if (
        numbering is None
        or (data.axis, data.outer, data.placed_by) != (0, ONE, None)
        or step.attribute("axis", 0) != 0
        or step.attribute("batch_dims", 0) != 0
        or data.sizes[0] != ROWS * numbering.stride
        or numbering.below not in (ONE, numbering.stride)
        or numbering.first_only != (step.node.op_type == "GatherND")
    ):
        raise Coupled("picks rows by their place in the batch")
    if numbering.first_only:
        shape = indexes.sizes[:-1] + data.sizes[indexes.sizes[-1].factor :]
    else:
        shape = indexes.sizes + data.sizes[1:]
    return Fact(data.element_type, shape, indexes.outer)


def carry(step: Step, output: Fact) -> Fact:
    """Add to a node's output what it inherits of its inputs' row numbers."""
    placed_by = next((fact.placed_by for fact in step.inputs if fact.placed_by), None)
    return replace(output, placed_by=placed_by, numbering=_numbering(step, output))


def _numbering(step: Step, output: Fact) -> Numbering | None:
    op, inputs = step.node.op_type, step.inputs
    known = [fact.numbering for fact in inputs if fact.numbering]
    if not known or any(numbering.first_only for numbering in known):
        return None
    if op in _KEEPS_VALUES or (op == "Cast" and output.element_type == onnx.TensorProto.INT64):
        return inputs[0].numbering
    if op == "Mul" and known == [_ROW_NUMBERS]:
        stride = next(filter(None, map(_scalar, inputs)), None)
        return Numbering(stride, ONE) if stride and stride.is_natural else None
    if op == "Add" and len(known) == 2:
        rows, offsets = sorted(known, key=lambda numbering: numbering.stride == ZERO)
        if rows.below == ONE and offsets.stride == ZERO:
            return Numbering(rows.stride, offsets.below)
    if op == "Concat" and step.axes(step.attribute("axis")) == [output.rank - 1]:
        first, *others = inputs
        alone = first.sizes[-1] == ONE and not any(fact.placed_by for fact in others)
        if first.numbering == _ROW_NUMBERS and alone and not output.sizes[-1].symbols:
            return replace(_ROW_NUMBERS, first_only=True)
    return None


def _scalar(fact: Fact) -> Size | None:
    return fact.values.flat[0] if fact.values is not None and fact.values.size == 1 else None
