"""One model version, ready to answer."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns

from tensorkiln.protocols.oip import Encoded, OipCodec
from tensorkiln.serving.batcher import Batcher, Result
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.store.catalog import Version


@dataclass(slots=True, weakref_slot=True)
class Tally:
    successes: int = 0
    success_ns: int = 0
    failures: int = 0
    failure_ns: int = 0

    def document(self) -> dict[str, dict[str, int]]:
        return {
            "success": {"count": self.successes, "ns": self.success_ns},
            "fail": {"count": self.failures, "ns": self.failure_ns},
        }


class Endpoint:
    """Holding one pins its engine, so a request in flight outlives a swap or a delete."""

    def __init__(
        self, version: Version, batcher: Batcher, scheduler: Scheduler, tally: Tally
    ) -> None:
        self.name, self.number = version.name, version.number
        self.platform = f"{batcher.info.runtime}_{version.format}"
        self.signature = batcher.signature
        self.batcher = batcher
        self._submit = scheduler.submit
        self._tally = tally
        self._codec = OipCodec(version.name, str(version.number), self.signature)

    def infer(
        self, body: bytes, header_length: int | None, reply: Callable[[Encoded | Exception], None]
    ) -> None:
        """Call `reply` once: at once for a request that is not valid, and otherwise later."""
        start, tally = perf_counter_ns(), self._tally

        def finish(result: Result) -> None:
            answer: Encoded | Exception
            try:
                if isinstance(result, Exception):
                    raise result
                answer = self._codec.encode(result, wanted, request_id)
                tally.successes += 1
                tally.success_ns += perf_counter_ns() - start
            except Exception as error:
                answer = error
                tally.failures += 1
                tally.failure_ns += perf_counter_ns() - start
            reply(answer)

        try:
            inputs, wanted, request_id = self._codec.decode(body, header_length)
        except Exception as error:
            finish(error)
        else:
            self._submit(self.batcher, inputs, finish)
