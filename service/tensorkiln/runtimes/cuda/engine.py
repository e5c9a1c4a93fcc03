"""ONNX Runtime on a GPU, with a CUDA graph for each shape that keeps coming."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime

from tensorkiln.documents import MODEL_FILE, EngineInfo
from tensorkiln.errors import DeviceLost, InferenceFailed
from tensorkiln.runtimes.cuda import calls
from tensorkiln.runtimes.cuda.buckets import SHARED_FILE, Bucket, Shelf, bucket_of, padded
from tensorkiln.runtimes.cuda.replay import Blueprint, Replay
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.runtimes.independence import Independence
from tensorkiln.runtimes.ort import OrtEngine, explain
from tensorkiln.tensors import Signature, Tensors

log = logging.getLogger(__name__)

# Past this, launching kernels is no part of a run's cost worth pinned memory.
_LARGEST_BYTES = 64 << 20
_USUAL_ROWS = (1, 2, 4, 8, 16, 32)
# A capture takes about a second, which no request waits for.
_capturer = ThreadPoolExecutor(1, "capture")


class CudaEngine:
    def __init__(self, info: EngineInfo, signature: Signature, folder: Path) -> None:
        self._independence = Independence(info, signature)
        gpu = info.gpu or 0
        settings: dict[str, object] = {"device_id": gpu, **info.settings}
        self._plain = OrtEngine(folder, "cuda", cuda=settings)
        self._stream = calls.Stream(gpu)
        self._weights: Tensors = {}
        self._blueprint: Blueprint | None = None
        self._shelf: Shelf[Replay] = Shelf()
        self._shelving = threading.Lock()
        self._automatic = True
        if info.cuda_graphs:
            to_gpu = onnxruntime.OrtValue.ortvalue_from_numpy
            with np.load(folder / SHARED_FILE) as shared:
                self._weights = {name: to_gpu(shared[name], "cuda", gpu) for name in shared}
            model = (folder / MODEL_FILE).read_bytes()
            self._blueprint = Blueprint(model, self._weights, gpu, settings)

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        try:
            if self._blueprint is None or not _is_modest(inputs):
                return self._plain.run(inputs | self._weights, cancel=cancel)
            rows = self._independence.rows(inputs)
            bucket = bucket_of(inputs, rows)
            with self._shelving:
                replay = self._shelf.get(bucket)
            if replay:
                return replay.run(inputs, rows)
            outputs = self._plain.run(inputs | self._weights, cancel=cancel)
            with self._shelving:
                if self._automatic and self._shelf.wants(bucket):
                    _capturer.submit(self._capture_quietly, inputs, rows)
            return outputs
        except (InferenceFailed, calls.CudaError) as error:
            self._require_device()
            raise InferenceFailed(str(error)) from None

    def prepare(self, inputs: Tensors) -> None:
        """Capture the graph for these shapes now, or raise. From then on, none comes unasked."""
        self._automatic = False
        if self._blueprint and _is_modest(inputs):
            rows = self._independence.rows(inputs)
            self._capture(bucket_of(inputs, rows), inputs)

    def _capture(self, bucket: Bucket, inputs: Tensors) -> None:
        assert self._blueprint
        if bucket not in self._shelf:
            inputs = padded(inputs, bucket)
            expected = self._plain.run(inputs | self._weights)
            try:
                replay = Replay(self._blueprint, inputs, expected)
            except Exception:
                # CUDA keeps the error for the thread's next kernel to find.
                with suppress(InferenceFailed):
                    self._plain.run(inputs | self._weights)
                raise
            with self._shelving:
                self._shelf.put(bucket, replay)

    def _capture_quietly(self, inputs: Tensors, rows: int | None) -> None:
        """With one size of row there are few buckets, and cuDNN is slow to plan for a new one."""
        buckets = [bucket_of(inputs, rows)]
        shapes = (end.shape for end in self._plain.session.get_inputs() if end.name in inputs)
        if rows and all(isinstance(size, int) for shape in shapes for size in shape[1:]):
            row_bytes = sum(array[0].nbytes for array in inputs.values())
            usual = (count for count in _USUAL_ROWS if count * row_bytes <= _LARGEST_BYTES)
            buckets += (bucket_of(inputs, count) for count in usual)
        try:
            for bucket in buckets:
                if self._shelf.has_place(bucket) and calls.has_room(self._stream.gpu):
                    self._capture(bucket, inputs)
        except Exception as error:
            log.info("a shape runs without a CUDA graph: %s", explain(error))

    def _require_device(self) -> None:
        """A fatal error fails every later call of the process, which tells it from the others."""
        try:
            self._stream.wait()
        except calls.CudaError as error:
            raise DeviceLost(f"the GPU has failed ({error}); the server is restarting") from None


def _is_modest(inputs: Tensors) -> bool:
    sizes = [array.nbytes for array in inputs.values()]
    return all(sizes) and sum(sizes) <= _LARGEST_BYTES
