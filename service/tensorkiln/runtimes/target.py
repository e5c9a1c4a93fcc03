"""What an engine is built for. An engine is never loaded on any other target."""

from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from typing import Self

import onnxruntime

from tensorkiln import __version__, machine
from tensorkiln.documents import Device, Options, digest_of
from tensorkiln.errors import DeviceUnavailable
from tensorkiln.runtimes.gpu import Gpu, find_gpu

# Raise this with any change to the compiler that makes earlier engines unfit to serve.
COMPILER_REVISION = 2


@dataclass(frozen=True)
class Target:
    id: str
    cores: int
    gpu: Gpu

    @classmethod
    def here(cls) -> Self:
        cores, gpu = machine.cpu_count(), find_gpu()
        software = [__version__, COMPILER_REVISION, onnxruntime.__version__, _openvino_version()]
        return cls(digest_of([software, machine.cpu_features(), cores, gpu.model]), cores, gpu)

    def device_for(self, options: Options) -> Device:
        if options.needs_gpu and not self.gpu.model:
            raise DeviceUnavailable(
                f"device={options.device} needs a working GPU, but {self.gpu.problem}"
            )
        if options.needs_gpu and options.gpu >= self.gpu.count:
            raise DeviceUnavailable(
                f"there is no {options.device}; the last GPU here is cuda:{self.gpu.count - 1}"
            )
        return "cuda" if self.gpu.model and options.device != "cpu" else "cpu"


def _openvino_version() -> str | None:
    return version("openvino") if find_spec("openvino") else None
