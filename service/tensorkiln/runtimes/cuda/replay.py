"""One CUDA graph: copy the inputs up, run every kernel, copy the outputs down."""

import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime

from tensorkiln.runtimes import ort
from tensorkiln.runtimes.cuda import calls
from tensorkiln.runtimes.cuda.buckets import fill, size_name
from tensorkiln.runtimes.engine import is_near
from tensorkiln.runtimes.guards import ALARM
from tensorkiln.tensors import Tensors

# Kernels that are chosen for fixed shapes round otherwise. A stale buffer is off by far more.
_GROSS_ERROR = 0.05


class Uncapturable(Exception):
    pass


@dataclass(frozen=True)
class Blueprint:
    model: bytes
    weights: dict[str, Any]
    gpu: int
    settings: dict[str, object]


class Replay:
    """Has a session to itself. A graph holds bare pointers, which any other run could move."""

    def __init__(self, blueprint: Blueprint, inputs: Tensors, expected: Tensors) -> None:
        self._lock = threading.Lock()
        self._blueprint = blueprint
        stream = calls.Stream(blueprint.gpu)
        self._session = session = _open_for(inputs, blueprint, stream)
        # An alarm on sizes alone has become a constant, whose copy could not be captured.
        parts = session.get_provider_graph_assignment_info()
        nodes = {node.name for part in parts for node in part.get_nodes()}
        self._constants = {
            n: a for n, a in expected.items() if n.startswith(ALARM) and n not in nodes
        }
        computed = {name: array for name, array in expected.items() if name not in self._constants}
        self._inputs, self._outputs = calls.Mirror(inputs, stream), calls.Mirror(computed, stream)
        binding = session.io_binding()
        for name, weight in blueprint.weights.items():
            binding.bind_ortvalue_input(name, weight)
        for mirror, bind in (
            (self._inputs, binding.bind_input),
            (self._outputs, binding.bind_output),
        ):
            for name, place in mirror.layout.places.items():
                address = mirror.device + place.offset
                bind(name, "cuda", blueprint.gpu, place.dtype, place.shape, address)
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def enqueue() -> None:
            self._inputs.upload()
            session.run_with_iobinding(binding, options)
            self._outputs.download()

        # Other values than the check's, to show up a result that the graph only remembers.
        fill(self._inputs.views, {name: np.flip(array) for name, array in inputs.items()})
        # The first run has cuDNN search, and the second allocates as all later ones will.
        for _ in range(2):
            enqueue()
            stream.wait()
        with ort.GPU_OPENING_OR_CAPTURE:
            self._launch = stream.capture(enqueue)
        for name, array in self.run(inputs, None).items():
            if not is_near(array, expected[name], _GROSS_ERROR):
                raise Uncapturable(f"replayed, it gives another {name!r}")

    def run(self, inputs: Tensors, rows: int | None) -> Tensors:
        """With `rows`, the inputs have only so many of the graph's."""
        with self._lock:
            fill(self._inputs.views, inputs)
            self._launch()
            return self._constants | {
                name: np.array(view[:rows] if rows and not name.startswith(ALARM) else view)
                for name, view in self._outputs.views.items()
            }


def _open_for(inputs: Tensors, blueprint: Blueprint, stream: calls.Stream) -> Any:
    """With every size fixed, the arithmetic on shapes folds away, and so the CPU's part of it."""
    options = ort.session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name, array in inputs.items():
        for axis, size in enumerate(array.shape):
            options.add_free_dimension_override_by_name(size_name(name, axis), size)
    own = {"user_compute_stream": int(stream.handle), "arena_extend_strategy": "kSameAsRequested"}
    session = ort.open_session(blueprint.model, "cuda", options, blueprint.settings | own)
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name != ort.PROVIDERS["cuda"]:
            raise Uncapturable(f"{part.get_nodes()[0].op_type} runs on the CPU")
    for end, memory in zip(session.get_inputs(), session.get_input_memory_infos(), strict=True):
        if memory.name != "Cuda":
            raise Uncapturable(f"input {end.name!r} is read on the CPU")
    return session
