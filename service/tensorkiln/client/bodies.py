"""Request bodies of a known length, which are streamed and can be sent again."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeAlias

import httpx

from tensorkiln.errors import InvalidRequest

_SMALL, _BLOCK = 1 << 15, 1 << 20


@dataclass(frozen=True)
class File:
    path: Path
    size: int

    @classmethod
    def at(cls, path: Path) -> Self:
        # Opened now, so that a file that cannot be read stops the upload before it starts.
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is not a regular file")
        path.open("rb").close()
        return cls(path, path.stat().st_size)

    def __len__(self) -> int:
        return self.size

    def blocks(self) -> Iterator[bytes]:
        left = self.size
        try:
            with self.path.open("rb") as file:
                while (block := file.read(_BLOCK)) and (left := left - len(block)) >= 0:
                    yield block
        except OSError as error:
            raise InvalidRequest(f"{self.path} cannot be read: {error.strerror}") from error
        if left:
            raise InvalidRequest(f"{self.path} changed while it was being sent")


Piece: TypeAlias = bytes | memoryview | File


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, pieces: Sequence[Piece], headers: Mapping[str, str] | None = None) -> None:
        self.pieces = pieces
        self.size = sum(map(len, pieces))
        self.headers = {"content-length": str(self.size), **(headers or {})} if pieces else {}
        self.on_disk = File in map(type, pieces)
        self.on_sent: Callable[[int], None] | None = None

    def __iter__(self) -> Iterator[bytes]:
        return self.blocks()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        read = partial(next, self.blocks(), b"")
        while block := await asyncio.to_thread(read) if self.on_disk else read():
            yield block

    def blocks(self, head: bytes = b"") -> Iterator[bytes]:
        """`head` and then the body, in blocks of a size that is worth a system call."""
        gathered, sent = head, 0
        for piece in self.pieces:
            for block in piece.blocks() if isinstance(piece, File) else _slices(piece):
                if len(gathered) + len(block) < _SMALL:
                    gathered += block
                else:
                    yield from filter(len, (gathered, block))
                    gathered = b""
                sent += len(block)
                if self.on_sent:
                    self.on_sent(sent)
        if gathered:
            yield gathered


def _slices(data: bytes | memoryview) -> Iterator[bytes]:
    """Views, which the HTTP stack takes for bytes, so that a tensor is not copied."""
    view = memoryview(data)
    return (view[start : start + _BLOCK] for start in range(0, len(view), _BLOCK))  # type: ignore[misc]
