"""KServe's Python model server with a custom predictor."""

import logging
from typing import Any

import grpc
import uvicorn
from kserve import InferOutput, InferRequest, InferResponse, Model, ModelServer

from benchmarks.peers.common import GRPC_PORT, HOST, NAME, PORT, WORKERS, run

logging.disable(logging.INFO)  # KServe would log several lines for each request.


class Mlp(Model):
    async def predict(self, payload: InferRequest, headers: object = None) -> InferResponse:
        y = run(payload.inputs[0].as_numpy())
        output = InferOutput("y", list(y.shape), "FP32", y.ravel().tolist())
        return InferResponse(payload.id or "0", self.name, [output])


class LoopbackConfig(uvicorn.Config):
    """KServe listens on every interface, and has no setting for that."""

    def __init__(self, app: str, **options: Any) -> None:
        options.update(host=HOST, access_log=False)
        super().__init__(app, **options)


def loopback_grpc(*arguments: Any, make: Any = grpc.aio.server, **options: Any) -> Any:
    server = make(*arguments, **options)
    listen = server.add_insecure_port
    server.add_insecure_port = lambda _: listen(f"{HOST}:{GRPC_PORT}")
    return server


if __name__ == "__main__":
    uvicorn.Config, grpc.aio.server = LoopbackConfig, loopback_grpc
    model = Mlp(NAME)
    model.ready = True
    server = ModelServer(
        PORT, GRPC_PORT, WORKERS, enable_grpc=bool(GRPC_PORT), enable_latency_logging=False
    )
    server.start([model])
