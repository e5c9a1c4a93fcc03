"""Describes a model's versions and signatures as TensorFlow Serving does."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorkiln.documents import Problem, State
from tensorkiln.tensors import Signature, TensorSpec

_DTYPES = {"FP16": "HALF", "BF16": "BFLOAT16", "FP32": "FLOAT", "FP64": "DOUBLE", "BYTES": "STRING"}
_STATES = {"queued": "START", "compiling": "LOADING", "ready": "AVAILABLE", "failed": "END"}


def version_status(
    number: int, state: State, error: Problem | None, *, unloaded: bool
) -> dict[str, Any]:
    code, message = ("UNKNOWN", error.error) if error else ("OK", "")
    return {
        "version": str(number),
        "state": "END" if unloaded else _STATES[state],
        "status": {"error_code": code, "error_message": message},
    }


def model_metadata(name: str, version: str, signatures: Mapping[str, Signature]) -> dict[str, Any]:
    definitions = {
        key: {
            "inputs": _tensors(spec for spec in signature.inputs if not spec.unused),
            "outputs": _tensors(signature.outputs),
            "method_name": "tensorflow/serving/predict",
        }
        for key, signature in signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": version},
        "metadata": {"signature_def": {"signature_def": definitions}},
    }


def _tensors(specs: Iterable[TensorSpec]) -> dict[str, Any]:
    return {
        spec.name: {
            "dtype": f"DT_{_DTYPES.get(spec.datatype, spec.datatype)}",
            "tensor_shape": {
                # Protobuf's JSON form writes a 64-bit integer as a string.
                "dim": [{"size": str(size), "name": ""} for size in spec.shape or ()],
                "unknown_rank": spec.shape is None,
            },
            "name": spec.name,
        }
        for spec in specs
    }
