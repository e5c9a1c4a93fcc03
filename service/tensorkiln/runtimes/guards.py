"""Wrappers that fail on inputs which a runtime alone would answer with nonsense, or crash on."""

from dataclasses import dataclass

from tensorkiln.errors import InferenceFailed
from tensorkiln.runtimes.engine import Cancel, Engine
from tensorkiln.tensors import Tensors

# Starts the name of each output that the compiler added. It is true where an index is out of range.
ALARM = "tensorkiln/out of range/"


@dataclass(eq=False)
class IndexGuard:
    """Takes the alarms out of an engine's outputs, and fails if one has gone off."""

    engine: Engine

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        outputs = self.engine.run(inputs, spread=spread, cancel=cancel)
        for alarm in [name for name in outputs if name.startswith(ALARM)]:
            if outputs.pop(alarm).any():
                node = alarm.removeprefix(ALARM)
                raise InferenceFailed(
                    f"the model rejected these inputs: an index at node {node!r} is out of bounds"
                )
        return outputs


@dataclass(eq=False)
class EmptinessGuard:
    """ONNX Runtime's recurrent ops end the process on a tensor with no values."""

    engine: Engine

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        for name, array in inputs.items():
            if not array.size:
                raise InferenceFailed(f"input {name!r} is empty, which a recurrent op cannot take")
        return self.engine.run(inputs, spread=spread, cancel=cancel)
