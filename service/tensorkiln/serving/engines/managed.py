"""An Engine that is loaded on demand, may be unloaded between runs, and is watched as it runs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from weakref import finalize

from pydantic import ByteSize

from tensorkiln.documents import WARMUP_FILE
from tensorkiln.errors import DeviceLost, InferenceFailed, NotReady
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.confined import Cell, ConfinedEngine, Crashed
from tensorkiln.runtimes.engine import Cancel, Engine
from tensorkiln.runtimes.loading import load_compiled
from tensorkiln.serving.engines import memory
from tensorkiln.serving.engines.ceiling import is_arena_full, is_exhaustion
from tensorkiln.serving.engines.files import EngineFiles
from tensorkiln.serving.engines.pool import Pool
from tensorkiln.serving.engines.seat import Seat
from tensorkiln.serving.engines.watchdog import Watchdog
from tensorkiln.tensors import Tensors, load_inputs

# What a session takes beside its weights.
_OVERHEAD = 512 << 10
# Growth past this many times the files' size is taken to be the doing of other threads.
_MOST_GROWTH = 4
_KEEPS_BUFFERS = "openvino"
# One at a time in each process, or retries together could take any amount of memory.
_retrying = threading.Lock()
_background = ThreadPoolExecutor(8, thread_name_prefix="engines")


class ManagedEngine:
    def __init__(
        self,
        pool: Pool,
        watchdog: Watchdog,
        recipe: str,
        files: EngineFiles,
        cell: Cell,
        on_damage: Callable[[], object],
    ) -> None:
        self.info, self.signature = cell.plan.info, cell.plan.signature
        self.seat = Seat(files.size + _OVERHEAD, (self.info.device, self.info.gpu))
        self._pool, self._watchdog = pool, watchdog
        self._recipe, self._files, self._cell = recipe, files, cell
        self._on_damage = on_damage
        # What a child does cannot harm this process, so it is not blamed for a crash here.
        self._suspect = None if self.info.confined else recipe
        self._loading = threading.Lock()
        self._waking: Future[None] | None = None
        self._restoring: Future[object] | None = None
        self._warm = False
        finalize(self, setattr, pool, "untidy", True)

    @property
    def loaded(self) -> bool:
        return self.seat.open

    def run(
        self, inputs: Tensors, *, spread: bool = False, cancel: Cancel | None = None
    ) -> Tensors:
        """This blocks while an unloaded engine is loaded. `wake` does that in the background."""
        try:
            outputs = self._run(inputs, spread, cancel)
        except DeviceLost as error:
            self._watchdog.retire(self._recipe, str(error), certain=False)
            raise
        except Crashed:
            if self.info.confined_until:
                self._confine("it crashed its process", certain=True)
            raise
        except (InferenceFailed, MemoryError) as error:
            if not (is_exhaustion(error) and self.info.device == "cpu"):
                raise
            outputs = self._run_alone(error, inputs, cancel)
        if self._files.watched:
            self._check_files()
        return outputs

    def wake(self) -> Future[None]:
        """Load in the background. Only the event loop may call this."""
        if self._waking is None or self._waking.done():
            self._waking = _background.submit(self.load)
        return self._waking

    def load(self) -> None:
        pool, seat = self._pool, self.seat
        with self._loading:
            while not seat.open:
                self._check_files()
                if not pool.admit(seat):
                    return
                try:
                    self._start()
                except Exception as error:
                    pool.release(seat)
                    if isinstance(error, DeviceLost):
                        self._watchdog.retire(self._recipe, str(error), certain=False)
                        raise
                    # The budget does not cover a GPU, which says for itself when it is full.
                    full = self.info.device == "cuda" and is_exhaustion(error)
                    if not (full and pool.evict_beside(seat)):
                        cause = ort.explain(error)
                        raise NotReady(f"the engine cannot be loaded: {cause}") from None

    def _run(self, inputs: Tensors, spread: bool, cancel: Cancel | None) -> Tensors:
        seat = self.seat
        while True:
            seat.runs.add(slot := self._watchdog.enter(self._suspect, cancel))
            try:
                if seat.open and (engine := seat.engine):
                    outputs = engine.run(inputs, spread=spread, cancel=cancel)
                    if isinstance(engine, memory.Metered) and engine.size > seat.size:
                        seat.size = engine.size
                        self._fit()
                    return outputs
            finally:
                seat.used_at = time.monotonic()
                seat.runs.remove(slot)
                self._watchdog.leave(slot)
            self.load()

    def _start(self) -> None:
        start = time.monotonic()
        self.seat.runs.add(slot := self._watchdog.enter(self._suspect, None))
        try:
            engine, size = self._load_in_child() if self.info.confined else self._load_here()
            self._warm_up(engine)
        finally:
            self.seat.runs.remove(slot)
            self._watchdog.leave(slot)
        size = engine.size if isinstance(engine, memory.Metered) else size
        self.seat.fill(engine, size, time.monotonic() - start)
        self._fit()

    def _fit(self) -> None:
        if self._pool.used > self._pool.budget:
            _background.submit(self._pool.refit, self.seat)

    def _load_here(self) -> tuple[Engine, int]:
        files, before = self._files, memory.private_bytes()
        with self._pool.ceiling.lifted():
            engine = load_compiled(self.info, self.signature, files.folder, self._cell.plan.cores)
        size = files.size + min(memory.private_bytes() - before, _MOST_GROWTH * files.size)
        if self.info.runtime == _KEEPS_BUFFERS:
            engine = memory.Metered(engine, size, self._cell.plan.cores)
        return engine, size

    def _load_in_child(self) -> tuple[Engine, int]:
        engine = ConfinedEngine(self._cell)
        return engine, engine.memory()

    def _warm_up(self, engine: Engine) -> None:
        """Only after the first load: later ones have requests waiting, which do it as well."""
        file = self._files.folder / WARMUP_FILE
        if file.exists() and not self._warm:
            inputs = load_inputs(file, self.signature)
            for spread in (True, False):
                # A random model may reject now what it took at its trial.
                with suppress(InferenceFailed):
                    engine.run(inputs, spread=spread)
        self._warm = True

    def _check_files(self) -> None:
        if self._files.changed():
            asked = self._restoring
            if asked is None or (asked.done() and asked.exception()):
                self._restoring = _background.submit(self._on_damage)
            raise NotReady("the model's files changed on the server's disk; it is being restored")

    def _run_alone(self, failure: Exception, inputs: Tensors, cancel: Cancel | None) -> Tensors:
        """Runs share their memory, so the one that found it gone may not have taken it."""
        self._pool.untidy = True
        try:
            # A run with no `cancel` is a tiny one on the event loop, which must not wait.
            with _retrying if cancel else nullcontext():
                return ConfinedEngine(self._cell).run(inputs, cancel=cancel)
        except InferenceFailed as again:
            if not (isinstance(again, Crashed) or is_exhaustion(again)):
                raise
        # The arena refuses a run at no cost to the rest of the process. The heap does not.
        if self._suspect and not is_arena_full(failure):
            self._confine("a run took all of the server's memory", certain=False)
        limit = ByteSize(self._cell.plan.run_memory).human_readable()
        raise InferenceFailed(
            f"these inputs make the model need more memory than the {limit} that a run may take; "
            "send less at a time, or raise --run-memory"
        )

    def _confine(self, reason: str, *, certain: bool) -> None:
        _background.submit(self._watchdog.confine, self._recipe, reason, certain=certain)
