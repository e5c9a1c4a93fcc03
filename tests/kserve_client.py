"""Asks a model in every way that KServe's clients can. It runs in KServe's own venv."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


async def ask(name, url, address):
    def request(binary):
        tensor = InferInput("x", [2], "FP32")
        tensor.set_data_from_numpy(np.float32([1, 2.5]), binary_data=binary)
        return InferRequest(name, [tensor])

    grpc = InferenceGRPCClient(address)
    v1, v2 = (InferenceRESTClient(RESTConfig(protocol=each)) for each in ("v1", "v2"))
    assert await grpc.is_server_live() and await grpc.is_server_ready()
    assert await grpc.is_model_ready(name) and await v2.is_model_ready(url, name)
    replies = {
        "typed": await grpc.infer(request(binary=False)),
        "raw": await grpc.infer(request(binary=True)),
        "JSON": await v2.infer(url, request(binary=False), name),
        "binary": await v2.infer(url, request(binary=True), name),
    }
    answers = {way: reply.outputs[0].as_numpy().tolist() for way, reply in replies.items()}
    return answers | {"v1": (await v1.infer(url, {"instances": [1, 2.5]}, name))["predictions"]}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(ask(*sys.argv[1:]))))
