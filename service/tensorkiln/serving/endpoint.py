"""One model version, ready to answer: the door that requests of every protocol come in by."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

from tensorkiln.errors import InvalidRequest, NotReady, Overloaded, listing
from tensorkiln.protocols.codec import Codec, Contract, HttpCodec, ReplyBody
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.bound_codec import BoundCodec
from tensorkiln.serving.call import Call
from tensorkiln.serving.converter import Converter
from tensorkiln.serving.counters import PENDING, PENDING_BYTES
from tensorkiln.serving.express import Express
from tensorkiln.serving.traffic import Traffic
from tensorkiln.store.versions import Version

Message = TypeVar("Message")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Signatures:
    """Those of one version. It does not hold the version's own endpoint, which holds it."""

    served: str
    others: dict[str, "Endpoint"] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    """Why a signature did not compile."""
    unloadable: dict[str, str] = field(default_factory=dict)
    """Why one that did cannot be loaded here."""

    def other(self, name: str) -> "Endpoint":
        if name in self.failed:
            raise InvalidRequest(f"the signature {name!r} cannot be served: {self.failed[name]}")
        if name in self.unloadable:
            raise NotReady(f"the signature {name!r} cannot be loaded: {self.unloadable[name]}")
        if name not in self.others:
            known = listing([self.served, *self.others])
            raise InvalidRequest(f"there is no signature {name[:200]!r}; there are {known}")
        return self.others[name]


class Endpoint:
    """Holding one pins its engine, so a request in flight outlives a swap or a delete."""

    def __init__(self, version: Version, batcher: Batcher, traffic: Traffic) -> None:
        self.name, self.number = version.name, version.number
        self.platform = f"{batcher.info.runtime}_{version.format}"
        self.facade, self.binding = version.facade, version.binding()
        self.signature = self.binding.signature if self.binding else batcher.engine.signature
        self.batcher, self.traffic = batcher, traffic
        self.tally = traffic.counters.tally((version.name, version.number))
        self.contract = Contract(
            version.name,
            str(version.number),
            self.signature,
            version.signature_name,
            batcher.info.runtime,
            batcher.info.batching,
            traffic.settings.max_elements,
            traffic.settings.max_json_depth,
            hurried=True,
        )
        self.converter = Converter(traffic.helpers, traffic.turn_on_loop)
        self.signatures = Signatures(version.signature_name)
        self._longest_wait = min(traffic.settings.max_wait, traffic.settings.request_timeout / 2)
        self._codecs: dict[type, BoundCodec] = {}
        self._expresses: dict[type, Express] = {}

    def admit(self, size: int) -> None:
        """Raise if a request of this size would be refused. It need not have arrived yet."""
        traffic, cells = self.traffic, self.tally.cells
        try:
            if cells[PENDING] >= traffic.settings.max_queue:
                raise self.overloaded("requests (--max-queue)")
            if traffic.scheduler.wait(self.batcher, cells[PENDING]) > self._longest_wait:
                raise self.overloaded("work (--max-wait)")
            traffic.room.check(size, kin=cells[PENDING_BYTES])
        except Overloaded:
            self.tally.failed("overloaded", 0)
            raise

    def hold(self, size: int, arrived: int) -> None:
        """Take room for the next piece of a body, or raise. The caller gives it back."""
        try:
            self.traffic.room.check(size, mine=arrived)
        except Overloaded:
            self.tally.failed("overloaded", 0)
            raise
        self.traffic.room.held += size

    def overloaded(self, what: str) -> Overloaded:
        return Overloaded(f"the queue of {self.name!r} is full of {what}; try again shortly")

    def submit(
        self,
        kind: type[Codec[Message, Answer]],
        message: Message,
        size: int,
        reply: Callable[[Answer | Exception], None],
        came: float | None = None,
    ) -> Call | None:
        """Call `reply` once, maybe at once. It must not raise. Return the call if it goes on.

        `came` is the moment from which the deadline counts, if that is not now.
        """
        try:
            self.admit(size)
        except Overloaded as refusal:
            reply(refusal)
            return None
        call = Call(self, self.codec(kind), message, size, reply, came or monotonic())
        call.begin()
        return call if call.reply else None

    def offer(
        self,
        kind: type[HttpCodec],
        body: bytes,
        json_length: int | None,
        reply: Callable[[ReplyBody | Exception], None],
    ) -> bool:
        """Take a small request by the express, if it is of a kind that goes that way."""
        if (express := self._expresses.get(kind)) is None:
            express = self._expresses[kind] = Express(
                self.codec(kind), self.batcher, self.tally, self.traffic.settings.max_response
            )
        return express.offer(body, json_length, reply, self.submit)

    def all_signatures(self) -> dict[str, "Endpoint"]:
        """Every signature that the version serves, this one first."""
        return {self.signatures.served: self} | self.signatures.others

    def codec(self, kind: type[Codec[Any, Any]]) -> BoundCodec:
        if kind not in self._codecs:
            self._codecs[kind] = BoundCodec(kind, self.contract, self.binding)
        return self._codecs[kind]
