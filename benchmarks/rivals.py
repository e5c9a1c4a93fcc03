"""Installs the servers of `peers/`, each in a venv of its own, and starts them at their best."""

import subprocess
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime

from benchmarks import oip
from benchmarks.machine import CACHE, CORES, BenchmarkError
from benchmarks.models import MLP, Model
from benchmarks.process import HOST, free_port, launch
from benchmarks.rounds import progress
from benchmarks.server import Server

UVICORN = ["uvicorn==0.58.0", "uvloop==0.24.0", "httptools==0.9.0"]
ORJSON = "orjson==3.13.0"
# The peer NAME is the module `peers/NAME_server.py`. Its first requirement names it in reports.
REQUIREMENTS = {
    "asgi": [*UVICORN, ORJSON],
    "bentoml": ["bentoml==1.4.40", *UVICORN[1:]],
    "fastapi": ["fastapi==0.170.9", "pydantic==2.14.4", *UVICORN],
    "kserve": ["kserve==0.21.0"],
    "litserve": ["litserve==0.2.19", *UVICORN[1:]],
    "mlserver": [
        "mlserver==1.7.1",
        "uvloop==0.21.0",
        "httptools==0.9.0",
        # Left to itself, pip finds no set of these that agree.
        "opentelemetry-instrumentation-fastapi==0.66b2",
        "opentelemetry-instrumentation-grpc==0.66b2",
        "opentelemetry-exporter-otlp-proto-grpc==1.45.2",
    ],
    "mosec": ["mosec==0.9.8", ORJSON],
    "triton-python": ["nvidia-pytriton==0.7.0"],
}
DEFAULT = ["mosec", "triton-python", "fastapi"]


def install(name: str) -> Path:
    """Returns the peer's interpreter. Every peer gets the ONNX Runtime release that we run."""
    folder = CACHE / "venvs" / name
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    requirements = [*REQUIREMENTS[name], f"onnxruntime=={onnxruntime.__version__}"]
    if not receipt.exists() or receipt.read_text().split() != requirements:
        progress(f"installing {name}")
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        command = [str(python), "-m", "pip", "install", *requirements]
        pip = subprocess.run(command, capture_output=True, text=True, check=False)
        if pip.returncode:
            raise BenchmarkError(f"installing {name} failed:\n{pip.stderr[-2000:]}")
        receipt.write_text("\n".join(requirements))
    return python


@contextmanager
def start(name: str, workers: int, model: Model = MLP, grpc_port: int = 0) -> Iterator[Server]:
    """Only KServe and MLServer take another model, or a port for gRPC."""
    port = free_port()
    url = f"http://{HOST}:{port}"
    command = [str(install(name)), "-m", f"benchmarks.peers.{name.replace('-', '_')}_server"]
    probe = oip.encode(url, model.name, model.feed(), "JSON").send
    with TemporaryDirectory() as scratch:
        settings = {
            "BENCH_MODEL": str(model.path),
            "BENCH_GRPC_PORT": str(grpc_port),
            "BENCH_PORT": str(port),
            "BENCH_WORKERS": str(workers),
            "BENCH_SCRATCH": scratch,
        }
        with launch(name, command, settings, probe) as tree:
            tree.settle()  # One worker has answered; the others may still be starting.
            tree.pause()
            version = f"{REQUIREMENTS[name][0].replace('==', ' ')}, workers: {workers}"
            yield Server(name, version, url, tree, encodings=("JSON",))


def best_workers(name: str) -> int:
    """Found by trial: more workers help some servers and only get in the way of others."""

    def rate(workers: int) -> float:
        with start(name, workers) as server:
            sample = server.measure(MLP, "JSON", MLP.connections, seconds=2)
        progress(f"  tuning {name}, workers {workers}: rate {sample['rate']:.0f}")
        return sample["rate"]

    return max(sorted({1, max(1, CORES // 2), CORES}), key=rate)
