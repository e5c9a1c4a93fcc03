"""One model version, ready to answer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, TypeVar

from tensorkiln.protocols.codec import Codec, Contract
from tensorkiln.serving.batcher import Batcher, Result
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.settings import Settings
from tensorkiln.store.catalog import Version

Message = TypeVar("Message")
Answer = TypeVar("Answer")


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
        self,
        version: Version,
        batcher: Batcher,
        scheduler: Scheduler,
        tally: Tally,
        settings: Settings | None = None,
    ) -> None:
        self.name, self.number = version.name, version.number
        self.platform = f"{batcher.info.runtime}_{version.format}"
        self.signature = batcher.signature
        self.batcher = batcher
        self.contract = Contract(
            version.name,
            str(version.number),
            batcher.signature,
            version.options.signature or "serving_default",
            batcher.info.runtime,
            batcher.info.batching,
            (settings or Settings()).max_elements,
        )
        self._submit = scheduler.submit
        self._tally = tally
        self._codecs: dict[type, Codec[Any, Any]] = {}

    def submit(
        self,
        kind: type[Codec[Message, Answer]],
        message: Message,
        size: int,
        reply: Callable[[Answer | Exception], None],
    ) -> None:
        """Call `reply` once: at once for a request that is not valid, and otherwise later."""
        start, tally = perf_counter_ns(), self._tally
        codec = self._codecs.get(kind) or self._codecs.setdefault(kind, kind(self.contract))

        def finish(result: Result) -> None:
            answer: Answer | Exception
            try:
                if isinstance(result, Exception):
                    raise result
                answer = codec.encode(result, decoded.form)
                tally.successes += 1
                tally.success_ns += perf_counter_ns() - start
            except Exception as error:
                answer = error
                tally.failures += 1
                tally.failure_ns += perf_counter_ns() - start
            reply(answer)

        try:
            decoded = codec.decode(message)
        except Exception as error:
            finish(error)
        else:
            self._submit(self.batcher, decoded.inputs, finish)

    async def infer(
        self, kind: type[Codec[Message, Answer]], message: Message, size: int
    ) -> Answer:
        """Answer a message of `size` bytes. Cancelling the task gives the request up."""
        answers: asyncio.Queue[Answer | Exception] = asyncio.Queue()
        self.submit(kind, message, size, answers.put_nowait)
        answer = await answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer
