"""Triton's C++ server with its Python backend, both from the nvidia-pytriton wheel.

The binary is run directly, as PyTriton's own API would add a proxy hop to every request.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from benchmarks.peers.common import HOST, MAX_BATCH, PORT, SCRATCH, WORKERS

CONFIG = f"""
backend: "python"
max_batch_size: {MAX_BATCH}
input {{ name: "x" data_type: TYPE_FP32 dims: 32 }}
output {{ name: "y" data_type: TYPE_FP32 dims: 4 }}
instance_group {{ kind: KIND_CPU count: {WORKERS} }}
dynamic_batching {{}}
"""

if __name__ == "__main__":
    packages = Path(sysconfig.get_path("purelib"))
    triton = packages / "pytriton" / "tritonserver"
    model = SCRATCH / "models" / "mlp"
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(CONFIG)
    shutil.copy(Path(__file__).with_name("triton_python_model.py"), model / "1" / "model.py")

    # The wheel has one stub for each Python release; Triton looks for it beside the backend.
    backends = shutil.copytree(triton / "backends", SCRATCH / "backends")
    stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backends / "python")
    libraries = [sysconfig.get_config_var("LIBDIR"), str(packages / "nvidia_pytriton.libs")]
    os.environ.update(
        LD_LIBRARY_PATH=os.pathsep.join(libraries),
        # The stub ignores PYTHONPATH, and takes its packages from the first python3 on PATH.
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    )
    os.execl(
        triton / "bin" / "tritonserver",
        "tritonserver",
        f"--model-repository={model.parent}",
        f"--backend-directory={backends}",
        f"--http-address={HOST}",
        f"--http-port={PORT}",
        f"--http-thread-count={WORKERS}",
        "--allow-grpc=false",
        "--allow-metrics=false",
    )
