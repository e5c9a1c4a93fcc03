"""gRPC by hand, on the h2 library, for what gRPC's own clients will not send."""

import re
import socket
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.events
import numpy as np
from tritonclient.grpc import service_pb2

from tensorkiln.tensors import DATATYPES

SERVICE = "/inference.GRPCInferenceService/"


def grpc_port(server):
    return int(re.search(r"serving gRPC on port (\d+)", server.log)[1])


def grpc_address(server):
    return f"127.0.0.1:{grpc_port(server)}"


def infer_request(name, x, input_name="x"):
    tensor = {"name": input_name, "datatype": DATATYPES[x.dtype], "shape": x.shape}
    return service_pb2.ModelInferRequest(
        model_name=name, inputs=[tensor], raw_input_contents=[x.tobytes()]
    )


def framed(message):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return b"\0" + len(data).to_bytes(4, "big") + data


@dataclass
class Reply:
    headers: dict = field(default_factory=dict)
    data: bytes = b""
    ended: bool = False

    @property
    def status(self):
        return int(self.headers["grpc-status"])

    @property
    def y(self):
        assert self.status == 0, self.headers
        response = service_pb2.ModelInferResponse.FromString(self.data[5:])
        return np.frombuffer(response.raw_output_contents[0], np.float32)


class Http2:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", grpc_port(server)), timeout=60)
        self.h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self.h2.initiate_connection()
        self.replies = {}
        self.farewell = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def begin(self, method="ModelInfer", headers=None):
        number = self.h2.get_next_available_stream_id()
        fields = {":method": "POST", ":scheme": "http", ":authority": "localhost"}
        fields |= {":path": SERVICE + method, "content-type": "application/grpc"}
        self.h2.send_headers(number, list((fields | (headers or {})).items()))
        self.replies[number] = Reply()
        return number

    def ask(self, data, method="ModelInfer", headers=None, end=True):
        number = self.begin(method, headers)
        self.h2.send_data(number, data, end_stream=end)
        return number

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def reply(self, number):
        while not self.replies[number].ended:
            self.flush()
            assert self.listen(), "the connection closed"
        return self.replies[number]

    def listen(self):
        """Take in what comes next. False once the server has hung up."""
        data = self.socket.recv(1 << 16)
        for event in self.h2.receive_data(data):
            reply = self.replies.get(getattr(event, "stream_id", None))
            if isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
                reply.headers.update(event.headers)
            elif isinstance(event, h2.events.DataReceived):
                reply.data += event.data
                self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                reply.ended = True
            elif isinstance(event, h2.events.ConnectionTerminated):
                self.farewell = event.error_code
        return bool(data)
