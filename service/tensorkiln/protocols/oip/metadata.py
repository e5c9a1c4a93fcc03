"""Describes a model version as the Open Inference Protocol and Triton do."""

from typing import Any

from tensorkiln.protocols.codec import Contract
from tensorkiln.tensors import FREE, Signature, TensorSpec

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
)
# A batch may have any size. Triton's clients need a number, and keep below it.
_MAX_BATCH_SIZE = 1024


def tensors_metadata(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": [tensor_metadata(spec) for spec in signature.inputs if not spec.unused],
        "outputs": [tensor_metadata(spec) for spec in signature.outputs],
    }


def tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    notes = {"any_rank": spec.shape is None, "optional": spec.optional, "labels": spec.labels}
    parameters = {key: value for key, value in notes.items() if value}
    described = {"name": spec.name, "datatype": spec.datatype, "shape": _sizes(spec)}
    return described | ({"parameters": parameters} if parameters else {})


def model_config(contract: Contract, platform: str, max_batch_size: int | None) -> dict[str, Any]:
    """Triton's `ModelConfig`, in which a model that batches has its first axis left out.

    `max_batch_size` is that of the configuration that the model came with, if there was one.
    """
    inputs = [spec for spec in contract.signature.inputs if not spec.unused]
    outputs = contract.signature.outputs
    if max_batch_size is None:
        # Triton has no way to say that a row is a scalar.
        shapes = [spec.shape or () for spec in (*inputs, *outputs)]
        has_rows = all(len(shape) > 1 and shape[0] == FREE for shape in shapes)
        max_batch_size = _MAX_BATCH_SIZE if has_rows and contract.batching else 0
    batched = max_batch_size > 0

    def described(spec: TensorSpec) -> dict[str, Any]:
        data_type = "TYPE_STRING" if spec.datatype == "BYTES" else f"TYPE_{spec.datatype}"
        return {"name": spec.name, "data_type": data_type, "dims": _sizes(spec)[batched:]}

    plain = {"format": "FORMAT_NONE", "is_shape_tensor": False}
    config = {
        "name": contract.name,
        "platform": platform,
        "backend": contract.runtime,
        "max_batch_size": max_batch_size,
        "input": [described(spec) | plain | {"optional": spec.optional} for spec in inputs],
        "output": [described(spec) for spec in outputs],
    }
    return config | ({"dynamic_batching": {}} if batched and contract.batching else {})


def _sizes(spec: TensorSpec) -> list[int]:
    return [FREE] if spec.shape is None else list(spec.shape)
