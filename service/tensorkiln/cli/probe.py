"""What `doctor` runs in processes of their own."""

import json
import sys
from pathlib import Path

FILE = "confinement.json"


def tell(_: Path, writable: Path, confinement: list[str]) -> None:
    (writable / FILE).write_text(json.dumps(confinement))


def use_the_cpu() -> None:
    import numpy as np
    import onnxruntime

    from tensorkiln.runtimes.gpu import PROBE_MODEL

    session = onnxruntime.InferenceSession(PROBE_MODEL, providers=["CPUExecutionProvider"])
    session.run(None, {"x": np.eye(2, dtype=np.float32)})
    names = onnxruntime.get_available_providers()
    print(", ".join(name.removesuffix("ExecutionProvider") for name in names))


def use_the_gpu() -> None:
    from tensorkiln.runtimes.gpu import find_gpu

    gpu = find_gpu()
    print(gpu.model or sys.exit(gpu.problem))
