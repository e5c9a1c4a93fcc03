"""mosec: a Rust front end that batches for Python workers."""

import sys

import orjson
from mosec import Runtime, Server, Worker

from benchmarks.peers import common
from benchmarks.peers.common import Rows


class Mlp(Worker):
    def deserialize(self, data: bytes) -> Rows:
        return common.decode(orjson.loads(data))

    def forward(self, data: list[Rows]) -> list[Rows]:
        return common.run_merged(data)

    def serialize(self, data: Rows) -> bytes:
        return orjson.dumps(common.encode(data))


if __name__ == "__main__":
    sys.argv += ["--address", common.HOST, "--port", str(common.PORT), "--log-level", "error"]
    sys.argv += ["--path", str(common.SCRATCH / "sockets")]
    server = Server()
    # A batch smaller than the load fills at once, and so never waits for the timer.
    runtime = Runtime(
        Mlp, num=common.WORKERS, max_batch_size=common.MAX_BATCH // 2, max_wait_time=1
    )
    server.register_runtime({common.ROUTE: [runtime]})
    server.run()
