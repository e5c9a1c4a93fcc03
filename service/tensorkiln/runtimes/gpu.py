"""Finds out whether CUDA works, by using it: ONNX Runtime lists the provider even with no GPU."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorkiln.errors import DeviceUnavailable
from tensorkiln.runtimes.ort import explain, open_session, session_options

# The ONNX model `y = MatMul(x, x)` on float[2,2], which the API process has no library to build.
PROBE_MODEL = bytes.fromhex(
    "08083a400a110a01780a017812017922064d61744d756c1201675a130a0178120e0a0c080112080a"
    "0208020a02080262130a0179120e0a0c080112080a0208020a02080242040a00100d"
)


@dataclass(frozen=True)
class Gpu:
    model: str | None
    """That of each, if there are several."""
    problem: str | None = None
    count: int = 0


def find_gpu() -> Gpu:
    """Probe in a process of its own, since a CUDA context holds GPU memory until exit."""
    if not any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/dxg")):
        return Gpu(None, "this machine has no NVIDIA driver")
    probe = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, text=True)
    if probe.returncode == 0:
        models = json.loads(probe.stdout.splitlines()[-1])
        return Gpu(", ".join(models), count=len(models))
    cause = (probe.stderr.splitlines() or ["the probe crashed"])[-1]
    return Gpu(None, f"{cause}; the `cuda` extra installs NVIDIA's libraries")


def select(gpu: int) -> None:
    """Make this the only GPU that the process sees. Call it before CUDA has started."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)


def check_gpu() -> None:
    """Raise unless this process can compute on the GPU."""
    try:
        session = open_session(PROBE_MODEL, "cuda", session_options())
        session.run(None, {"x": np.eye(2, dtype=np.float32)})
    except Exception as error:
        raise DeviceUnavailable(explain(error)) from error


if __name__ == "__main__":
    from tensorkiln.runtimes.cuda import calls

    try:
        check_gpu()
    except DeviceUnavailable as error:
        sys.exit(str(error))
    print(json.dumps(calls.models()))
