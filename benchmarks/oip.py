"""Just enough of the Open Inference Protocol to ask a question and judge the answer.

It shares no code with tensorkiln, so a fault in the server's codec cannot hide itself.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx
import numpy as np
import orjson

from benchmarks.machine import BenchmarkError
from benchmarks.models import Load, Tensors

Encoding = Literal["binary", "JSON"]
HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {"float32": "FP32", "int64": "INT64", "object": "BYTES"}
TOLERANCE = 1e-4

# No keep-alive: a server that has been paused may drop its idle connections as it wakes.
http = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@dataclass(frozen=True)
class Request:
    url: str
    headers: dict[str, str]
    body: bytes

    def send(self) -> httpx.Response:
        return http.post(self.url, content=self.body, headers=self.headers)


def begin(request: Request) -> HTTPConnection:
    """Sends it. httpx would copy a large body again and again, holding up other threads."""
    url = urlsplit(request.url)
    connection = HTTPConnection(url.netloc, timeout=120)
    connection.request("POST", url.path, request.body, request.headers)
    return connection


def exchange(request: Request) -> None:
    """Sends it, and reads the answer without decoding it."""
    with closing(begin(request)) as connection:
        response = connection.getresponse()
        body = response.read()
    if response.status != httpx.codes.OK:
        raise BenchmarkError(f"{request.url}: {response.status} {body[:500]!r}")


def encode(server: str, model: str, feed: Tensors, encoding: Encoding) -> Request:
    url = f"{server}/v2/models/{model}/infer"
    inputs: list[dict[str, Any]] = [
        {"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]}
        | (
            {"data": array.ravel().tolist() if array.dtype == object else array.ravel()}
            if encoding == "JSON"
            else {"parameters": {"binary_data_size": array.nbytes}}
        )
        for name, array in feed.items()
    ]
    if encoding == "JSON":
        body = orjson.dumps({"inputs": inputs}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Request(url, {"Content-Type": "application/json"}, body)
    head = orjson.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(head))}
    return Request(url, headers, head + b"".join(array.tobytes() for array in feed.values()))


def decode(response: httpx.Response) -> Tensors:
    """Reads FP32 outputs, which are all that the benchmark's models have."""
    body = response.content
    offset = int(response.headers.get(HEADER_LENGTH, len(body)))
    tensors = {}
    for output in orjson.loads(body[:offset])["outputs"]:
        if size := (output.get("parameters") or {}).get("binary_data_size"):
            array = np.frombuffer(body[offset : offset + size], "<f4")
            offset += size
        else:
            array = np.array(output["data"], np.float32)
        tensors[output["name"]] = array.reshape(output["shape"])
    return tensors


def check(server: str, model: Load, encoding: Encoding) -> None:
    """Sends every case at once, so that a batcher which mixes up its callers is caught."""
    requests = [encode(server, model.name, feed, encoding) for feed, _ in model.cases]
    with ThreadPoolExecutor(len(requests)) as pool:
        responses = list(pool.map(Request.send, requests))
    for response, (_, expected) in zip(responses, model.cases, strict=True):
        if response.status_code != httpx.codes.OK:
            raise BenchmarkError(f"{response.url}: {response.status_code} {response.text[:500]}")
        compare(str(response.url), decode(response), expected, model.tolerance)


def compare(source: str, answer: Tensors, expected: Tensors, limit: float | None = None) -> None:
    for name, right in expected.items():
        if name not in answer or answer[name].shape != right.shape:
            raise BenchmarkError(f"{source}: no output {name} of shape {right.shape}")
        error = np.abs(answer[name] - right).max() / np.abs(right).max()
        if not error <= (limit or TOLERANCE):  # Written so that NaN fails.
            raise BenchmarkError(f"{source}: {name} is off by {error:.2g}")
