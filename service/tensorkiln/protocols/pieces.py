"""A long reply goes to the socket from where its tensors lie. To join them takes fresh pages."""

from collections.abc import Sequence
from typing import Any, TypeAlias

Piece: TypeAlias = bytes | memoryview

_JOINED_BYTES = 1 << 18


class Pieces:
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, ([bytes(self)],)


Content: TypeAlias = bytes | Pieces


def content_of(pieces: Sequence[Piece]) -> Content:
    return b"".join(pieces) if sum(map(len, pieces)) <= _JOINED_BYTES else Pieces(pieces)


def pieces_of(content: Content) -> Sequence[Piece]:
    return content.pieces if isinstance(content, Pieces) else (content,)
