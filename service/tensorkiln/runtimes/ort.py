"""The ONNX Runtime engine."""

import ctypes
import re
import threading
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from tensorkiln.documents import MODEL_FILE, WEIGHTS_FILE, Device, EngineInfo
from tensorkiln.errors import DeviceUnavailable, InferenceFailed, UnsupportedOp
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.tensors import DTYPES, Array, Tensors

NAME = "onnxruntime"
PROVIDERS: dict[Device, str] = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# Opening a CUDA session waits for the whole device. During a capture on any thread, both fail.
GPU_OPENING_OR_CAPTURE = threading.Lock()

_BF16 = DTYPES["BF16"]
_ONNX_BFLOAT16 = 16
_FATAL_ONLY = 4
# The ONNX model `y = Neg(x)`. An arena shrinks only at the end of a run.
_TRIVIAL_MODEL = bytes.fromhex(
    "08083a2c0a0d0a017812017922034e65673a001201675a0b0a017812060a0408011200620b0a017912060a0408"
    "01120042040a001011"
)
_shrinker: Any = None
"""A session on the shared arena, once there is one."""

ort.set_default_logger_severity(_FATAL_ONLY)


def session_options(threads: int = 1) -> Any:
    options = ort.SessionOptions()
    # Whatever is loaded runs as it was verified; only the compiler turns this up.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    # Failures reach the client as errors. Logging them too would let a client flood the log.
    options.log_severity_level = _FATAL_ONLY
    # Long enough to be awake for a lone caller's next request, and too short to burden others.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "600")
    return options


def share_arena(most_bytes: int) -> None:
    """From now on, CPU engines take their tensors from one arena, which refuses to grow past this.

    With an arena each, every engine would keep for good what its largest run had needed.
    """
    global _shrinker
    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(cpu, ort.OrtArenaCfg({"max_mem": most_bytes}))
    _shrinker = open_session(_TRIVIAL_MODEL, "cpu", _on_shared_arena(session_options()))


def shrink_arena() -> None:
    if _shrinker:
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        _shrinker.run(None, {"x": np.zeros((), np.float32)}, options)


def _on_shared_arena(options: Any) -> Any:
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Weights among the tensors would keep the arena from shrinking.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    return options


def open_session(
    model: Path | bytes,
    device: Device,
    options: Any,
    cuda: dict[str, object] | None = None,
    **more: Any,
) -> Any:
    """A session on exactly this device: left alone, ONNX Runtime falls back to the CPU."""
    providers: list[Any] = [PROVIDERS["cpu"]]
    if device == "cuda":
        _load_cuda_libraries()
        providers.insert(0, (PROVIDERS["cuda"], {"use_tf32": 0} | (cuda or {})))
    with GPU_OPENING_OR_CAPTURE if device == "cuda" else nullcontext():
        session = ort.InferenceSession(model, options, providers, enable_fallback=0, **more)
    if session.get_providers()[0] != PROVIDERS[device]:
        raise DeviceUnavailable("ONNX Runtime could not start its CUDA provider")
    return session


@cache
def _load_cuda_libraries() -> None:
    ort.preload_dlls()


def explain(error: Exception) -> str:
    """ONNX Runtime's message, without file paths and C++ signatures."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    text = re.sub(
        r"\S+\.(?:cc|h|cu|cpp):\d+ (?:.*?::.*?\)(?: const)?(?: \[with .*?\])?|\w+) ", "", text
    )
    text = re.sub(r"/\S*/scratch/\S*/", "", text)
    return " ".join(text.split())[:2000] or type(error).__name__


def run_options(cancel: Cancel) -> Any:
    options = ort.RunOptions()
    cancel.on_request(partial(setattr, options, "terminate", True))
    return options


def load(info: EngineInfo, folder: Path, cores: int) -> "OrtEngine":
    # These may not have been saved with their weights packed. Packing would fill the arena.
    unpacked = info.optimization in ("portable", "none")
    return OrtEngine(folder, "cpu", cores if info.parallel else 1, arena=not unpacked)


class OrtEngine:
    def __init__(
        self,
        folder: Path,
        device: Device,
        threads: int = 1,
        cuda: dict[str, object] | None = None,
        *,
        arena: bool = True,
        options: Any = None,
        name: str = MODEL_FILE,
    ) -> None:
        """With `options` there is one session, which has just those."""

        def options_for(threads: int) -> Any:
            options = session_options(threads)
            options.enable_cpu_mem_arena = arena
            return _on_shared_arena(options) if _shrinker and arena and device == "cpu" else options

        model = folder / name
        threads = threads if device == "cpu" and options is None else 1
        options = options or options_for(threads)
        self.session = self._narrow = open_session(model, device, options, cuda)
        # Under load, one thread for each run is fastest. A second session costs little only when
        # the weights are in a file of their own, which both sessions map.
        if threads > 1 and (folder / WEIGHTS_FILE).exists():
            self._narrow = open_session(model, device, options_for(1))
        self._outputs = [output.name for output in self.session.get_outputs()]
        ends = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        self._takes_bf16 = any("bfloat16" in end.type for end in ends)
        self._gives_bf16 = any("bfloat16" in end.type for end in self.session.get_outputs())
        if self._gives_bf16 and any(
            "string" in end.type for end in (*ends, *self.session.get_outputs())
        ):
            raise UnsupportedOp("a model with strings cannot give BF16; cast its outputs to FP32")

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        options = cancel and run_options(cancel)
        session = self.session if spread else self._narrow
        try:
            # ONNX Runtime converts no bfloat16 to or from NumPy, so those go as raw memory.
            if self._gives_bf16:
                feed = {name: _to_value(array) for name, array in inputs.items()}
                results = map(_to_array, session.run_with_ort_values(self._outputs, feed, options))
            elif self._takes_bf16:
                feed = {name: _to_value(a) if a.dtype == _BF16 else a for name, a in inputs.items()}
                results = session.run(self._outputs, feed, options)
            else:
                results = session.run(self._outputs, inputs, options)
            return dict(zip(self._outputs, results, strict=True))
        # Its exception classes share no base but this one.
        except Exception as error:
            raise InferenceFailed(f"the model rejected these inputs: {explain(error)}") from None


def _to_value(array: Array) -> Any:
    if array.dtype == _BF16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(np.uint16), _ONNX_BFLOAT16
        )
    return ort.OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    memory = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(memory, _BF16).reshape(value.shape())
