"""Turns stored files into a warm engine, and notices when they are no longer fit for that."""

import logging
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from weakref import WeakValueDictionary, finalize

from tensorkiln.documents import WARMUP_FILE, EngineInfo, Files, Portable
from tensorkiln.errors import InferenceFailed, NotReady
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.confined import ConfinedEngine, Plan
from tensorkiln.runtimes.engine import COMPILED, Engine, load_compiled
from tensorkiln.runtimes.target import Target
from tensorkiln.serving.batcher import Batcher
from tensorkiln.store import Store
from tensorkiln.store.blobs import Damaged
from tensorkiln.store.catalog import Version
from tensorkiln.tensors import load_inputs

log = logging.getLogger(__name__)


class Rebuilding(NotReady):
    """Neither the engine nor the portable model can be loaded until a worker has remade them."""


class Loader:
    def __init__(self, store: Store, target: Target, *, allow_unconfined: bool) -> None:
        self._allow_unconfined = allow_unconfined
        self._store = store
        self._target = target
        # Versions with one recipe share an engine, for as long as any of them holds it.
        self._loaded: WeakValueDictionary[tuple[str, bool], Batcher] = WeakValueDictionary()
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._guard = threading.Lock()
        self._awaited: set[tuple[str, int]] = set()

    def load(self, version: Version) -> Batcher:
        """The engine of a ready version or, while that is rebuilt, its portable model."""
        assert version.portable
        with self._guard:
            lock = self._locks.setdefault(version.recipe, threading.Lock())
        with lock:
            if build := version.build:
                self._awaited.discard((version.name, version.number))
                try:
                    return self._open(version, version.portable, build.files, build.engine)
                except Damaged as error:
                    log.warning("the engine of %s is unusable: %s", version.name, error)
            # Asked for once, so that a rebuild that fails is not tried again and again.
            if (version.name, version.number) not in self._awaited:
                self._awaited.add((version.name, version.number))
                self._store.jobs.rebuild(version, self._target.id)
            try:
                info = self.portable_info(version, version.portable)
                return self._open(version, version.portable, version.portable.files, info)
            except Damaged:
                raise Rebuilding(
                    f"model {version.name!r} is being rebuilt from its upload"
                ) from None

    def portable_info(self, version: Version, portable: Portable) -> EngineInfo:
        device = self._target.device_for(version.options)
        if portable.runtime != ort.NAME and not version.options.needs_gpu:
            # Only a compile finds out whether a framework can use the GPU.
            device = "cpu"
        return EngineInfo(
            runtime=portable.runtime,
            provider=ort.PROVIDERS[device] if portable.runtime == ort.NAME else portable.runtime,
            device=device,
            gpu=version.options.gpu if device == "cuda" else None,
            precision=portable.precision,
            optimization="portable",
            batching=False,
            batching_reason="the portable model serves until an engine is built for this machine",
        )

    def _open(
        self, version: Version, portable: Portable, files: Files, info: EngineInfo
    ) -> Batcher:
        key = (version.recipe, info.optimization == "portable")
        if batcher := self._loaded.get(key):
            return batcher
        warmup = {name: blob for name, blob in portable.files.items() if name == WARMUP_FILE}
        with ExitStack() as folders:
            folder = folders.enter_context(self._store.blobs.checkout(files | warmup))
            try:
                engine = self._start(info, folder, folders)
            except Exception as error:
                cause = ort.explain(error)
                raise NotReady(f"model {version.name!r} cannot be loaded: {cause}") from error
            if warmup:
                inputs = load_inputs(folder / WARMUP_FILE, portable.signature)
                for spread in (True, False):
                    # A random model may reject now what it took at its trial.
                    with suppress(InferenceFailed):
                        engine.run(inputs, spread=spread)
        self._loaded[key] = batcher = Batcher(engine, info, portable.signature)
        return batcher

    def _start(self, info: EngineInfo, folder: Path, folders: ExitStack) -> Engine:
        if info.runtime in COMPILED:
            return load_compiled(info, folder, self._target.cores)
        threads = self._target.cores if info.parallel else 1
        scratch = Path(folders.enter_context(self._store.blobs.scratch()))
        plan = Plan(info.runtime, info.device, threads, self._allow_unconfined)
        engine = ConfinedEngine(plan, folder, scratch)
        # The files must outlast this call, for the child that replaces one that dies.
        finalize(engine, folders.pop_all().close)
        return engine
