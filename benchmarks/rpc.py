"""Asks a server over gRPC with tritonclient's messages, and puts it under load with h2load."""

import re
from typing import Literal

import grpc
import numpy as np
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from benchmarks import h2load
from benchmarks.machine import BenchmarkError
from benchmarks.models import Load, Tensors
from benchmarks.oip import Request, compare
from benchmarks.rounds import Sample

Contents = Literal["raw", "typed"]
METHOD = "/inference.GRPCInferenceService/ModelInfer"
_PREFIX_BYTES = 5
_MOST_CHANNELS = 8


def encode(model: str, feed: Tensors, contents: Contents) -> bytes:
    request = ModelInferRequest(model_name=model, id="1")
    for name, array in feed.items():
        tensor = request.inputs.add(name=name, datatype="FP32", shape=array.shape)
        if contents == "raw":
            request.raw_input_contents.append(array.tobytes())
        else:
            tensor.contents.fp32_contents.extend(array.ravel().tolist())
    return request.SerializeToString()


def decode(data: bytes) -> Tensors:
    response = ModelInferResponse.FromString(data)
    raw = [np.frombuffer(contents, "<f4") for contents in response.raw_output_contents]
    values = raw or [np.float32(output.contents.fp32_contents) for output in response.outputs]
    return {o.name: v.reshape(o.shape) for o, v in zip(response.outputs, values, strict=True)}


def check(address: str, model: Load, contents: Contents) -> int:
    """Sends every case at once. Returns the bytes that an answer takes."""
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        ask = channel.unary_unary(METHOD).future
        calls = [
            ask(encode(model.name, feed, contents), timeout=60, wait_for_ready=True)
            for feed, _ in model.cases
        ]
        for call, (_, expected) in zip(calls, model.cases, strict=True):
            if call.exception():
                raise BenchmarkError(f"{address}: {call.code().name} {call.details()}")
            compare(address, decode(call.result()), expected)
        return _PREFIX_BYTES + len(calls[0].result())


def framed(address: str, message: bytes) -> Request:
    headers = {"content-type": "application/grpc", "te": "trailers"}
    body = b"\0" + len(message).to_bytes(4, "big") + message
    return Request(f"http://{address}{METHOD}", headers, body)


def load(address: str, message: bytes, calls: int, seconds: int, answer_bytes: int) -> Sample:
    """Keeps `calls` in flight, on up to eight connections."""
    channels = min(calls, _MOST_CHANNELS)
    options = f"-c{channels}", f"-m{calls // channels}", f"-D{seconds}"
    with h2load.running(framed(address, message), *options) as process:
        report, _ = process.communicate()
    found = re.search(r"(\d+) succeeded, 0 failed.*\((\d+)\) data", report, re.DOTALL)
    # To h2load a gRPC error is a success too. But it has no message, so the bytes fall short.
    if not found or not 0 < int(found[1]) * answer_bytes <= int(found[2]):
        raise BenchmarkError(f"{address}: some calls failed:\n{report[-1000:]}")
    return {"rate": int(found[1]) / seconds}
