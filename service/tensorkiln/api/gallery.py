"""Gets a stored graph in the view that is asked for, and has it drawn if need be."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorkiln.errors import NotReady
from tensorkiln.graph.painter import GRAPH_FILE, paint
from tensorkiln.graph.view import View
from tensorkiln.store.blobs import Blobs

_CACHE_BYTES = 32 << 20
_MOST_WAITING = 16


class Gallery:
    """Draws one picture at a time, and keeps those that were asked for last."""

    def __init__(self) -> None:
        self._painter = ThreadPoolExecutor(1, "painter")
        self._pictures: dict[tuple[str, View], bytes] = {}
        self._pending: dict[tuple[str, View], asyncio.Future[bytes]] = {}

    async def picture(self, blobs: Blobs, blob: str, view: View) -> bytes:
        if view.is_stored:
            return await asyncio.to_thread(_read, blobs, blob)
        key = (blob, view)
        if key in self._pictures:
            return self._keep(key, self._pictures[key])
        if key not in self._pending:
            if len(self._pending) >= _MOST_WAITING:
                raise NotReady(f"{_MOST_WAITING} graphs are waiting to be drawn; try again shortly")
            loop = asyncio.get_running_loop()
            self._pending[key] = loop.run_in_executor(self._painter, _paint, blobs, blob, view)
            self._pending[key].add_done_callback(lambda _: self._pending.pop(key))
        return self._keep(key, await asyncio.shield(self._pending[key]))

    def _keep(self, key: tuple[str, View], picture: bytes) -> bytes:
        self._pictures.pop(key, None)
        self._pictures[key] = picture
        while sum(map(len, self._pictures.values())) > _CACHE_BYTES:
            del self._pictures[next(iter(self._pictures))]
        return picture


def _read(blobs: Blobs, blob: str) -> bytes:
    with blobs.checkout({GRAPH_FILE: blob}) as source:
        return (source / GRAPH_FILE).read_bytes()


def _paint(blobs: Blobs, blob: str, view: View) -> bytes:
    with blobs.checkout({GRAPH_FILE: blob}) as source, blobs.scratch() as scratch:
        return paint(view, source, Path(scratch))
