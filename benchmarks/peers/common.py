"""What every peer shares: its settings, the model, and the least OIP that can be answered.

Peers validate only what their frameworks validate for them, which errs in their favour.
"""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

# From the environment, because most frameworks import the module anew in each worker.
MODEL = os.environ["BENCH_MODEL"]
PORT = int(os.environ["BENCH_PORT"])
GRPC_PORT = int(os.environ["BENCH_GRPC_PORT"])
WORKERS = int(os.environ["BENCH_WORKERS"])
SCRATCH = Path(os.environ["BENCH_SCRATCH"])
NAME = Path(MODEL).stem
HOST = "127.0.0.1"
ROUTE = "/v2/models/mlp/infer"
MAX_BATCH = 64

Rows = NDArray[np.float32]
Json = dict[str, Any]


@cache
def _session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Waking a second thread costs more than this model does.
    return onnxruntime.InferenceSession(MODEL, options, ["CPUExecutionProvider"])


def run(x: Rows) -> Rows:
    y: Rows = _session().run(None, {"x": x})[0]
    return y


def run_merged(requests: Sequence[Rows]) -> list[Rows]:
    """One run for many requests, each of one row."""
    return list(run(np.concatenate(requests))[:, None])


def decode(request: Json) -> Rows:
    tensor = request["inputs"][0]
    return np.array(tensor["data"], np.float32).reshape(tensor["shape"])


def encode(y: Rows) -> Json:
    output = {"name": "y", "datatype": "FP32", "shape": y.shape, "data": y.ravel().tolist()}
    return {"model_name": "mlp", "outputs": [output]}
