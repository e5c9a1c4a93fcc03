"""A TensorFlow Lite model in its interpreter."""

import threading
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf

from tensorkiln.runtimes.tensorflow.values import rejection, to_array
from tensorkiln.tensors import Tensors

LITE_FILE, SELECTION_FILE = "model.tflite", "selection.json"


class Selection(msgspec.Struct):
    """What is served: a subgraph, and the index in it of each tensor."""

    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class LiteEngine:
    def __init__(self, folder: Path, threads: int) -> None:
        self._ends = msgspec.json.decode((folder / SELECTION_FILE).read_bytes(), type=Selection)
        self._owner = tf.lite.Interpreter(str(folder / LITE_FILE), num_threads=threads)
        # The public methods reach a subgraph only through a signature, which older files lack.
        self._interpreter: Any = self._owner._interpreter
        self._interpreter.AllocateTensors(self._ends.subgraph)
        # An interpreter holds one run's tensors.
        self._running = threading.Lock()

    def run(self, inputs: Tensors, *, spread: bool = False) -> Tensors:
        with self._running:
            try:
                return self._invoke(inputs)
            except (RuntimeError, ValueError) as error:
                raise rejection(error) from None

    def _invoke(self, inputs: Tensors) -> Tensors:
        interpreter, ends = self._interpreter, self._ends
        for name, index in ends.inputs.items():
            shape = np.array(inputs[name].shape, np.int32)
            interpreter.ResizeInputTensor(index, shape, False, ends.subgraph)
        interpreter.AllocateTensors(ends.subgraph)
        # A fused LSTM, which only a stateless one becomes, would start from its last run's end.
        interpreter.ResetVariableTensors()
        for name, index in ends.inputs.items():
            interpreter.SetTensor(index, inputs[name], ends.subgraph)
        interpreter.Invoke(ends.subgraph)
        return {
            name: to_array(interpreter.GetTensor(index, ends.subgraph))
            for name, index in ends.outputs.items()
        }
