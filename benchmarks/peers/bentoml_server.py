"""BentoML, with the model inline: its adaptive batching costs more than this model does."""

import os
import sys

import bentoml

from benchmarks.peers.common import HOST, PORT, ROUTE, SCRATCH, WORKERS, Json, decode, encode, run


@bentoml.service(
    workers=WORKERS, metrics={"enabled": False}, logging={"access": {"enabled": False}}
)
class Mlp:
    @bentoml.api(route=ROUTE)
    async def infer(self, inputs: list[Json]) -> Json:
        return encode(run(decode({"inputs": inputs})))


if __name__ == "__main__":
    os.environ["BENTOML_HOME"] = str(SCRATCH)
    serve = ["serve", "benchmarks.peers.bentoml_server:Mlp", f"--host={HOST}", f"--port={PORT}"]
    os.execl(sys.executable, sys.executable, "-m", "bentoml", *serve)
