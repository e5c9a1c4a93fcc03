"""Seldon's MLServer with a custom runtime."""

import asyncio

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse

from benchmarks.peers.common import GRPC_PORT, HOST, NAME, PORT, SCRATCH, WORKERS, run


class Mlp(MLModel):
    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        y = run(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


async def serve() -> None:
    settings = Settings(
        host=HOST,
        http_port=PORT,
        grpc_port=GRPC_PORT,
        debug=False,
        gzip_enabled=False,
        metrics_endpoint=None,
        metrics_dir=str(SCRATCH / "metrics"),
        environments_dir=str(SCRATCH / "environments"),
        # 0 runs the model in the server's own process, which beats a pool of one.
        parallel_workers=0 if WORKERS == 1 else WORKERS,
    )
    model = ModelSettings(name=NAME, implementation="benchmarks.peers.mlserver_server.Mlp")
    await MLServer(settings).start([model])


if __name__ == "__main__":
    uvloop.install()
    asyncio.run(serve())
