"""Raw HTTP, for what httpx will not do: pipelining, odd framing, requests that arrive together."""

import http.client
import json
import socket
from contextlib import ExitStack

from tests.server import decode_reply, encode_request


def request_bytes(path, body=b"", headers=None, method="POST"):
    fields = {"Host": "localhost", "Content-Length": len(body)} | (headers or {})
    lines = [
        f"{method} {path} HTTP/1.1",
        *(f"{k}: {v}" for k, v in fields.items() if v is not None),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


def infer_bytes(served, inputs, headers=None):
    body, own = encode_request(inputs, binary=True)
    return request_bytes(f"{served.path}/infer", body, own | (headers or {}))


class Wire:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.reader = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.reader.close()
        self.socket.close()

    def reply(self):
        status = int(self.reader.readline().split()[1])
        headers = http.client.parse_headers(self.reader)
        return status, headers, self.reader.read(int(headers.get("content-length", 0)))

    def outputs(self):
        """The tensors of the next reply, or its error."""
        status, headers, body = self.reply()
        return decode_reply(body, headers) if status == 200 else json.loads(body)


def all_at_once(server, served, requests):
    """Hold back each request's last byte, so that they are all complete within one moment."""
    with ExitStack() as stack:
        sends = [
            (stack.enter_context(Wire(server)), infer_bytes(served, each)) for each in requests
        ]
        for wire, data in sends:
            wire.send(data[:-1])
        for wire, data in sends:
            wire.send(data[-1:])
        return [wire.outputs() for wire, _ in sends]
