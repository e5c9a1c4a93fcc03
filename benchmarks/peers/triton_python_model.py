"""The model file that Triton's Python backend loads."""

from typing import Any

import triton_python_backend_utils as triton

from benchmarks.peers.common import run_merged


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        rows = [triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [triton.InferenceResponse([triton.Tensor("y", y)]) for y in run_merged(rows)]
