"""The few CUDA calls that ONNX Runtime does not offer."""

import ctypes
from collections.abc import Callable
from typing import Any
from weakref import finalize

import numpy as np
from cuda.bindings import runtime

from tensorkiln.runtimes.cuda.buckets import Layout
from tensorkiln.tensors import Tensors

_THREAD_LOCAL = runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal


class CudaError(Exception):
    pass


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    error, *results = function(*arguments)
    if error != runtime.cudaError_t.cudaSuccess:
        raise CudaError(f"{function.__name__} gave {error.name}")
    return results[0] if len(results) == 1 else results


def models() -> list[str]:
    gpus = range(call(runtime.cudaGetDeviceCount))
    return [call(runtime.cudaGetDeviceProperties, gpu).name.decode() for gpu in gpus]


def has_room(gpu: int) -> bool:
    """Graphs are a luxury, and leave the last quarter of the memory to models."""
    call(runtime.cudaSetDevice, gpu)
    free, total = call(runtime.cudaMemGetInfo)
    return bool(free > total / 4)


class Stream:
    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        call(runtime.cudaSetDevice, gpu)
        self.handle = call(runtime.cudaStreamCreateWithFlags, runtime.cudaStreamNonBlocking)
        finalize(self, runtime.cudaStreamDestroy, self.handle)

    def wait(self) -> None:
        call(runtime.cudaStreamSynchronize, self.handle)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` sends to the stream. Return a function that does it all again."""
        # ONNX Runtime's own capture is global: it fails the calls of every other model meanwhile.
        call(runtime.cudaStreamBeginCapture, self.handle, _THREAD_LOCAL)
        try:
            work()
        except BaseException:
            runtime.cudaStreamEndCapture(self.handle)
            raise
        graph = call(runtime.cudaStreamEndCapture, self.handle)
        try:
            executable = call(runtime.cudaGraphInstantiate, graph, 0)
        finally:
            runtime.cudaGraphDestroy(graph)

        def replay() -> None:
            call(runtime.cudaSetDevice, self.gpu)
            call(runtime.cudaGraphLaunch, executable, self.handle)
            self.wait()

        finalize(replay, runtime.cudaGraphExecDestroy, executable)
        return replay


class Mirror:
    """Tensors of fixed shapes in pinned memory, and room for them on the GPU."""

    def __init__(self, like: Tensors, stream: Stream) -> None:
        self.layout = Layout(like)
        self._stream = stream
        size = self.layout.size
        self._host: int = call(runtime.cudaMallocHost, size)
        finalize(self, runtime.cudaFreeHost, self._host)
        self.device: int = call(runtime.cudaMalloc, size)
        finalize(self, runtime.cudaFree, self.device)
        memory = (ctypes.c_uint8 * size).from_address(self._host)
        self.views = self.layout.views(np.ctypeslib.as_array(memory))

    def upload(self) -> None:
        self._copy(self.device, self._host)

    def download(self) -> None:
        self._copy(self._host, self.device)

    def _copy(self, target: int, source: int) -> None:
        kind = runtime.cudaMemcpyKind.cudaMemcpyDefault
        call(runtime.cudaMemcpyAsync, target, source, self.layout.size, kind, self._stream.handle)
