"""Lightning's LitServe, with batching."""

from litserve import LitAPI, LitServer

from benchmarks.peers import common
from benchmarks.peers.common import Json, Rows


class Mlp(LitAPI):
    def decode_request(self, request: Json) -> Rows:
        return common.decode(request)

    def batch(self, inputs: list[Rows]) -> list[Rows]:
        return inputs

    def predict(self, x: list[Rows]) -> list[Rows]:
        return common.run_merged(x)

    def encode_response(self, output: Rows) -> Json:
        return common.encode(output)


if __name__ == "__main__":
    api = Mlp(max_batch_size=common.MAX_BATCH, batch_timeout=0.001, api_path=common.ROUTE)
    LitServer(api, accelerator="cpu", workers_per_device=common.WORKERS, fast_queue=True).run(
        host=common.HOST, port=common.PORT, log_level="error", generate_client_file=False
    )
