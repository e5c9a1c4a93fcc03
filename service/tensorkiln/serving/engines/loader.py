"""Chooses what runs a version: its engine or its portable model, here or in a confined child."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from weakref import WeakValueDictionary

from tensorkiln.documents import WARMUP_FILE, EngineInfo, Files, Portable, digest_of
from tensorkiln.errors import DeviceLost, DeviceUnavailable, NotReady
from tensorkiln.runtimes import ort
from tensorkiln.runtimes.confined import Cell
from tensorkiln.runtimes.hosted import Plan
from tensorkiln.runtimes.loading import COMPILED
from tensorkiln.runtimes.target import Target
from tensorkiln.serving.batcher import Batcher
from tensorkiln.serving.engines.ceiling import limit_runs
from tensorkiln.serving.engines.files import EngineFiles
from tensorkiln.serving.engines.flight_recorder import FlightRecorder
from tensorkiln.serving.engines.managed import ManagedEngine
from tensorkiln.serving.engines.pool import Pool
from tensorkiln.serving.engines.watchdog import Watchdog
from tensorkiln.settings import Settings
from tensorkiln.store import Store
from tensorkiln.store.blobs import Damaged
from tensorkiln.store.versions import Version
from tensorkiln.tensors import Signature

log = logging.getLogger(__name__)

# What a child needs beside its runs: a framework, its threads, and copies made while loading.
_CHILD_BYTES, _CHILD_BYTES_PER_CORE, _CHILD_COPIES = 1 << 30, 64 << 20, 4
_ASK_AGAIN_SECONDS = 2


class Rebuilding(NotReady):
    """Neither the engine nor the portable model can be loaded until a worker has remade them."""


class Unloadable(NotReady):
    """The files are sound, but the runtime does not take them."""


class Loader:
    """One for each API process. Making it sets that process's limits on memory."""

    def __init__(
        self, settings: Settings, store: Store, target: Target, recorder: FlightRecorder
    ) -> None:
        self._settings, self._store, self._target = settings, store, target
        ceiling = limit_runs(settings, target.cores)
        self.pool = Pool(settings.memory_budget // settings.workers, ceiling)
        self.watchdog = watchdog = Watchdog(settings, store, recorder)
        # Of its own, so that loads which wait for S3 or for room hold up no call to the catalog.
        self._threads = ThreadPoolExecutor(16, thread_name_prefix="loader")
        # Versions with one recipe share an engine, for as long as any of them holds it.
        self._opened: WeakValueDictionary[str, Batcher] = WeakValueDictionary()
        self._locks: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        self._guard = threading.Lock()
        # When each version asked for a rebuild. A job goes with its version, so twins ask too.
        self._asked: dict[tuple[str, str], float] = {}
        self._unloadable: set[str] = set()
        watchdog.blame_last_crash()
        _repeat(0.25, watchdog.check_runs)
        _repeat(1, watchdog.end_terms)
        _repeat(1, self.pool.tidy)

    async def load(self, version: Version) -> Batcher:
        """The engine of a ready version or, while that is unusable, its portable model."""
        return await asyncio.wrap_future(self._threads.submit(self._load, version))

    def _load(self, version: Version) -> Batcher:
        portable = version.portable
        assert portable
        with self._guard:
            lock = self._locks.setdefault(version.recipe, threading.Lock())
        with lock:
            if batcher := self._open_build(version, portable):
                return batcher
            # Asked for once, so that a rebuild that fails is not tried again and again.
            if not (_identity(version) in self._asked or version.recipe in self._unloadable):
                self._ask_for_rebuild(version)
            try:
                info = self._portable_info(version, portable)
                return self._open(version, portable, portable.files, info)
            except Damaged:
                # Nothing serves, and the upload may have been mended since a rebuild failed.
                if self._asked.get(_identity(version), 0) < time.monotonic() - _ASK_AGAIN_SECONDS:
                    self._ask_for_rebuild(version)
                raise Rebuilding(
                    f"model {version.name!r} is being rebuilt from its upload"
                ) from None

    def engine_of(self, version: Version) -> EngineInfo | None:
        """What runs this version here, or will once it is asked for."""
        if version.state != "ready" or version.portable is None:
            return None
        if version.build and version.recipe not in self._unloadable:
            return _placed(version.build.engine, version.portable)
        with suppress(DeviceUnavailable):
            return _placed(self._portable_info(version, version.portable), version.portable)
        return None

    def _ask_for_rebuild(self, version: Version) -> None:
        self._store.jobs.rebuild(version, self._target.id)
        self._asked[_identity(version)] = time.monotonic()

    def _open_build(self, version: Version, portable: Portable) -> Batcher | None:
        self._unloadable.discard(version.recipe)
        if build := version.build:
            self._asked.pop(_identity(version), None)
            try:
                return self._open(version, portable, build.files, build.engine)
            except (Damaged, Unloadable) as error:
                log.warning("the engine of %s is unusable: %s", version.name, error)
                if isinstance(error, Unloadable):
                    # A rebuild would make the same files.
                    self._unloadable.add(version.recipe)
        return None

    def _portable_info(self, version: Version, portable: Portable) -> EngineInfo:
        # Only a compile finds out whether the model runs on a GPU, and is right there.
        device = self._target.device_for(version.options) if version.options.needs_gpu else "cpu"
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
        info = _placed(info, portable)
        key = digest_of([version.recipe, files, info.model_dump()])
        if batcher := self._opened.get(key):
            return batcher
        if not find_spec(info.runtime):
            raise Unloadable(
                f"model {version.name!r} runs on {info.runtime}, which this server lacks; "
                f"install tensorkiln[{info.runtime}] or use the full image"
            )
        warmup = {name: blob for name, blob in portable.files.items() if name == WARMUP_FILE}
        held = EngineFiles(self._store.blobs, files | warmup)
        cell = self._cell(info, portable.signature, held)
        on_damage = partial(self._reopen, version.recipe, key)
        engine = ManagedEngine(self.pool, self.watchdog, version.recipe, held, cell, on_damage)
        try:
            engine.load()
        except DeviceLost:
            raise
        except NotReady as error:
            raise Unloadable(f"model {version.name!r}: {error}") from None
        if info.confined_until and portable.quarantine and portable.quarantine.until:
            self.watchdog.terms[version.recipe] = portable.quarantine.until
        self._opened[key] = batcher = Batcher(engine)
        return batcher

    def _cell(self, info: EngineInfo, signature: Signature, files: EngineFiles) -> Cell:
        settings, cores = self._settings, self._target.cores
        plan = Plan(
            info=info,
            signature=signature,
            cores=cores,
            run_memory=settings.run_memory,
            allow_unconfined=settings.allow_unconfined,
        )
        own = _CHILD_BYTES + _CHILD_BYTES_PER_CORE * cores + _CHILD_COPIES * files.size
        return Cell(plan, files.folder, self._store.blobs.scratch, own + settings.run_memory)

    def _reopen(self, recipe: str, key: str) -> None:
        """Opening checks the hashes again, and has whatever fails them fetched or rebuilt."""
        log.error("a file of the engine %s was changed in place", recipe[:12])
        self._opened.pop(key, None)
        self._store.catalog.announce(recipe)


def _repeat(seconds: float, chore: Callable[[], None]) -> None:
    def loop() -> None:
        while True:
            time.sleep(seconds)
            try:
                chore()
            except Exception:
                log.exception("looking after the engines failed; it will be tried again")

    threading.Thread(target=loop, daemon=True).start()


def _identity(version: Version) -> tuple[str, str]:
    return version.recipe, version.created_at


def _placed(info: EngineInfo, portable: Portable) -> EngineInfo:
    """With where it runs. A run in a child is never quick enough for the event loop."""
    quarantine, until = portable.quarantine, None
    if info.runtime not in COMPILED:
        reason = f"a model on {info.runtime} is a program"
    elif quarantine and quarantine.in_force:
        reason = quarantine.reason
        until = quarantine.until and datetime.fromtimestamp(quarantine.until, UTC).isoformat()
    else:
        return info
    place = {"confined": True, "confined_reason": reason, "confined_until": until}
    return info.model_copy(update=place | {"steady": False})
