"""Reads the members of zip and tar archives, with bounded time and memory whatever they claim."""

import io
import lzma
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeAlias

from pydantic import ByteSize

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileLimit, InvalidModel

Members: TypeAlias = Iterator[tuple[str, Iterator[bytes] | str]]
"""The name of each file, and its content in pieces or the name of an earlier file with it."""

ZIP, GZIP, TAR = rb"PK\x03\x04", rb"\x1f\x8b", rb"(?s:.{257})ustar"

# What the readers raise on bad bytes. RuntimeError is for a password or an unknown compression.
DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)

_PIECE = 1 << 20
_LARGEST_TAR_HEADER = 1 << 20
_MOST_TAR_PADDING = 1 << 24
# Parallel compressors write a gzip stream for each block, of some 64 KiB or more.
_FREE_STREAMS, _BYTES_A_STREAM = 1000, 1 << 14
_ZIP_ENTRY, _BYTES_AN_ENTRY = b"PK\x01\x02", 1024


class Room:
    """What is left of the limits."""

    def __init__(self, limits: UploadLimits) -> None:
        self.limits = limits
        self._files, self._bytes = limits.files, limits.unpacked

    def take(self, *, files: int = 0, size: int = 0) -> None:
        self._files -= files
        self._bytes -= max(size, 0)
        if self._files < 0:
            raise CompileLimit(
                f"the archive has over {self.limits.files:,} entries; pack the model alone, or "
                "raise --max-files"
            )
        if self._bytes < 0:
            most = ByteSize(self.limits.unpacked).human_readable()
            raise CompileLimit(f"the archive unpacks to over {most}; raise --max-unpacked")


def measure_zip(path: Path, room: Room) -> None:
    """By its index alone. A reader stops at the size that the index states."""
    with suppress(*DAMAGE), _CountingFile(path, room) as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        room.take(files=len(members), size=sum(member.file_size for member in members))
        if sum(member.compress_size for member in members) > path.stat().st_size:
            raise InvalidModel("the archive is damaged: its entries overlap, or run past its end")


class _CountingFile(io.FileIO):
    """ZipFile reads a whole index at once, and then makes an object of each entry."""

    def __init__(self, path: Path, room: Room) -> None:
        super().__init__(path)
        self._limits = room.limits

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size <= _PIECE:
            return super().read(size)
        # First by the index's size, so that it need not fit into memory.
        Room(self._limits).take(files=size // _BYTES_AN_ENTRY)
        index = super().read(size)
        Room(self._limits).take(files=index.count(_ZIP_ENTRY))
        return index


def zip_members(path: Path) -> Members:
    """For a zip that has been measured."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, zip_pieces(archive, member)


def zip_pieces(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    size = _PIECE
    with archive.open(member) as content:
        # These expand all that one read gives them, and 4 KiB of bzip2 can hold 4 GiB.
        if member.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            size = content.MIN_READ_SIZE = 128  # type: ignore[attr-defined]
        yield from iter(partial(content.read, size), b"")


def holds_tar(path: Path) -> bool:
    """Whether a gzipped file begins as a tar archive does."""
    with suppress(*DAMAGE), io.BufferedReader(_Gunzipped(path)) as stream:
        tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "replace")
        return True
    return False


def tar_members(path: Path, room: Room, *, gzipped: bool) -> Members:
    stream: IO[bytes] = io.BufferedReader(_Gunzipped(path)) if gzipped else path.open("rb")
    sizes: dict[str, int] = {}
    with stream, tarfile.open(fileobj=stream, mode="r:", tarinfo=_TarMember) as archive:
        for member in archive:
            sizes[member.name] = sizes.get(member.linkname, 0) if member.islnk() else member.size
            # Headers count too, or an archive of nothing else could expand without end.
            room.take(files=1, size=sizes[member.name] + member.offset_data - member.offset)
            # Each later member would get a copy of these.
            archive.pax_headers = {}
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, iter(partial(content.read, _PIECE), b"")
            elif member.islnk() and member.linkname in sizes:
                yield member.name, member.linkname
            elif member.issym():
                raise InvalidModel(
                    f"{member.name!r} in the archive is a symbolic link; pack the files themselves "
                    "(tar --dereference)"
                )
        # The checksum of a gzip comes after the padding of its tar.
        if gzipped and len(stream.read(_MOST_TAR_PADDING + 1)) > _MOST_TAR_PADDING:
            raise tarfile.ReadError(f"over {_MOST_TAR_PADDING >> 20} MiB of padding follow its end")


class _TarMember(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> object:
        """The hook for subclasses. Past it, a long name or a pax header is read whole."""
        # The archive's offset stays put along a chain of headers.
        size = self.offset - archive.offset + (0 if self.isfile() else self.size)
        if size > _LARGEST_TAR_HEADER:
            raise tarfile.ReadError(f"it has a header of {size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Gunzipped(io.RawIOBase):
    """The `gzip` module takes a turn in Python for each empty stream and each byte of padding."""

    def __init__(self, path: Path) -> None:
        self._pieces = _gunzip(path)
        self._piece = memoryview(b"")
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Forward only, which is all that a sound tar archive needs."""
        goal = offset + (self._position if whence == io.SEEK_CUR else 0)
        if goal < self._position:
            raise tarfile.ReadError("an entry has a negative size")
        while self._position < goal and self.read(min(goal - self._position, _PIECE)):
            pass
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        self._piece = self._piece or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._piece))
        buffer[:size], self._piece = self._piece[:size], self._piece[size:]
        self._position += size
        return size


def _gunzip(path: Path) -> Iterator[bytes]:
    """Up to the end of the file, or to whatever follows the last stream."""
    streams = size = 0
    with path.open("rb") as file:
        data = file.read(_BYTES_A_STREAM)
        while re.match(GZIP, data):
            if (streams := streams + 1) > _FREE_STREAMS + size // _BYTES_A_STREAM:
                raise InvalidModel(
                    f"the upload is over {streams - 1:,} tiny gzip streams in a row; compress it "
                    "again as one"
                )
            stream = zlib.decompressobj(wbits=zlib.MAX_WBITS | 16)
            while not stream.eof:
                if not (data := data or file.read(_BYTES_A_STREAM)):
                    raise EOFError("the gzip stream ends early")
                if piece := stream.decompress(data, _PIECE):
                    size += len(piece)
                    yield piece
                data = stream.unconsumed_tail
            data = stream.unused_data
            data += file.read(_BYTES_A_STREAM - len(data))
