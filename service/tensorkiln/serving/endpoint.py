"""One model version, ready to answer."""

from collections.abc import Callable

from tensorkiln.protocols.oip import Encoded, OipCodec
from tensorkiln.serving.batcher import Batcher, Result
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.store.catalog import Version
from tensorkiln.tensors import Signature


class Endpoint:
    """Holding one pins its engine, so a request in flight outlives a swap or a delete."""

    def __init__(
        self, version: Version, signature: Signature, batcher: Batcher, scheduler: Scheduler
    ) -> None:
        self.name, self.number = version.name, version.number
        self.signature = signature
        self.batcher = batcher
        self._submit = scheduler.submit
        self._codec = OipCodec(version.name, str(version.number), signature)

    def infer(
        self, body: bytes, header_length: int | None, reply: Callable[[Encoded | Exception], None]
    ) -> None:
        """Raise for a request that is not valid. Otherwise call `reply` once, later."""
        inputs, wanted, request_id = self._codec.decode(body, header_length)

        def finish(result: Result) -> None:
            if isinstance(result, Exception):
                reply(result)
                return
            try:
                encoded = self._codec.encode(result, wanted, request_id)
            except Exception as error:
                reply(error)
            else:
                reply(encoded)

        self._submit(self.batcher, inputs, finish)
