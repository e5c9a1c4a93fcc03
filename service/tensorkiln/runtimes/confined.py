"""An Engine that lives in a confined child: for models that are programs, or that have crashed.

Runs share one child, each on a socket of its own. A crash, or the kill that stops a cancelled run,
ends them all, so each of the others is tried again in a child that it has to itself. Only a run
that dies there too has failed.
"""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from weakref import WeakValueDictionary, finalize

import psutil

from tensorkiln.errors import InferenceFailed, NotReady
from tensorkiln.runtimes import hosted
from tensorkiln.runtimes.engine import Cancel
from tensorkiln.runtimes.hosted import Plan, pack, unpack
from tensorkiln.runtimes.loading import COMPILED
from tensorkiln.sandbox.child import MOST_DESCRIPTORS, Order
from tensorkiln.sandbox.zygote import Abandoned, Zygote
from tensorkiln.tensors import Tensors

# A cancelled run gets as long to finish as a new child would take to start, within these bounds.
_PATIENCE_SECONDS = (0.25, 3.0)
# More than one, so that runs which are stuck do not keep others out.
_RUNS_PER_CORE = 4

_zygotes: WeakValueDictionary[str, Zygote] = WeakValueDictionary()


class Crashed(InferenceFailed):
    """The inputs killed a child that ran nothing else."""


@dataclass
class Cell:
    """All that it takes to start a child for one model."""

    plan: Plan
    folder: Path
    scratch: Callable[[], TemporaryDirectory[str]]
    memory: int
    zygote: Zygote = field(init=False)

    def __post_init__(self) -> None:
        runtime = self.plan.info.runtime
        module = COMPILED.get(runtime, f"{__package__}.{runtime}").partition(":")[0]
        self.zygote = _zygotes.setdefault(runtime, Zygote(f"{hosted.__name__}:serve", [module]))


class ConfinedEngine:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._child = _Child(cell)
        self._restarting = threading.Lock()

    def memory(self) -> int:
        """What the child holds beyond the pages that it shares with its zygote."""
        with suppress(psutil.Error):
            return self._child.process.memory_full_info().uss
        return 0

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        request, cancel = bytes([spread]) + pack(inputs), cancel or Cancel()
        with self._restarting:
            if self._child.dead:
                self._child = _Child(self._cell)
            shared = self._child
        with suppress(Crashed):
            return shared.ask(request, cancel)
        own = _Child(self._cell)
        try:
            return own.ask(request, cancel)
        finally:
            if self._child.dead:
                self._child = own
            else:
                own.end()


class _Child:
    def __init__(self, cell: Cell) -> None:
        start = time.monotonic()
        pairs = [Pipe() for _ in range(min(_RUNS_PER_CORE * cell.plan.cores, MOST_DESCRIPTORS))]
        ours, theirs = zip(*pairs, strict=True)
        belongings = ExitStack()
        self.end = finalize(self, belongings.close)
        scratch = belongings.enter_context(cell.scratch())
        order = Order(str(cell.folder), scratch, cell.memory, cell.plan.info.device == "cuda")
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        try:
            child = cell.zygote.fork(order, [end.fileno() for end in theirs])
            belongings.callback(child.kill)
            self.process = psutil.Process(child.pid)
            for end in theirs:
                end.close()
            ours[0].send_bytes(cell.plan.model_dump_json().encode())
            unpack(ours[0].recv_bytes())
        except (Abandoned, EOFError, OSError, psutil.Error, InferenceFailed) as error:
            self.end()
            cause = error if isinstance(error, InferenceFailed) else "it crashed"
            raise NotReady(f"the model's process did not start: {cause}") from None
        for channel in ours:
            self._idle.put(channel)
        least, most = _PATIENCE_SECONDS
        self._patience = min(max(time.monotonic() - start, least), most)

    @property
    def dead(self) -> bool:
        return not self.end.alive

    def ask(self, request: bytes, cancel: Cancel) -> Tensors:
        channel = self._idle.get()
        try:
            if not cancel.requested:
                return unpack(self._exchange(channel, request, cancel))
        except (EOFError, OSError):
            self.end()
            if not cancel.requested:
                raise Crashed("the model's process crashed on these inputs") from None
        finally:
            self._idle.put(channel)
        raise InferenceFailed("the run was cancelled")

    def _exchange(self, channel: Connection, request: bytes, cancel: Cancel) -> bytes:
        answered = threading.Event()

        def end_unless_answered() -> None:
            if not answered.wait(self._patience):
                self.end()

        cancel.on_request(lambda: threading.Thread(target=end_unless_answered).start())
        try:
            channel.send_bytes(request)
            return channel.recv_bytes()
        finally:
            answered.set()
            cancel.on_request(None)
