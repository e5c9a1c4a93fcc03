"""Opens the parts of an upload, archives included, as one set of named files.

Members are written under numbers, never under their own names, so no name can reach outside.
"""

import lzma
import posixpath
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeAlias

from pydantic import ByteSize

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import CompileLimit, InvalidModel

Upload: TypeAlias = dict[str, Path]
"""Each file by the relative name that the user gave it."""

# What the readers raise on bad bytes. RuntimeError is for a password or an unknown compression.
DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)

_ZIP, _GZIP, _TAR, _TAR_OFFSET = b"PK\x03\x04", b"\x1f\x8b", b"ustar", 257
_LARGEST_TAR_HEADER = 1 << 20


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def refuse_oversized_zip(path: Path, limits: UploadLimits) -> None:
    """By its index alone. It covers the formats that are zips, which a framework unpacks."""
    if head_of(path).startswith(_ZIP):
        with suppress(*DAMAGE), zipfile.ZipFile(path) as archive:
            room = _Room(limits)
            for member in archive.infolist():
                room.take(member.file_size)


def unpack(parts: Upload, folder: Path, limits: UploadLimits) -> Upload:
    """A lone archive stands for its members."""
    if len(parts) > 1:
        return {_normal(name): path for name, path in parts.items()}
    [path] = parts.values()
    head = head_of(path)
    if head.startswith(_ZIP):
        members = _zip_members(path, _Room(limits))
    elif head.startswith(_TAR, _TAR_OFFSET) or (head.startswith(_GZIP) and _holds_tar(path)):
        members = _tar_members(path, _Room(limits))
    else:
        return parts

    folder.mkdir()
    files: Upload = {}
    try:
        for count, (name, content) in enumerate(members):
            if not _is_litter(name := _normal(name)):
                files[name] = folder / str(count)
                with content, files[name].open("wb") as copy:
                    shutil.copyfileobj(content, copy, 1 << 20)
    except DAMAGE as error:
        raise InvalidModel(f"the archive is cut short, damaged or locked: {error}") from None
    return files


def pack(files: dict[str, Path], file: Path) -> Path:
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in files.items():
            archive.write(path, name)
    return file


class _Room:
    """What is left of the limits."""

    def __init__(self, limits: UploadLimits) -> None:
        self._limits = limits
        self._files, self._bytes = limits.files, limits.unpacked

    def take(self, size: int) -> None:
        self._files -= 1
        self._bytes -= max(size, 0)
        if self._files < 0:
            raise CompileLimit(
                f"the archive has over {self._limits.files:,} entries; pack the model alone, or "
                "raise --max-files"
            )
        if self._bytes < 0:
            most = ByteSize(self._limits.unpacked).human_readable()
            raise CompileLimit(f"the archive unpacks to over {most}; raise --max-unpacked")


class _TarMember(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> object:
        """The hook for subclasses. Past it, a long name or a pax header is read whole."""
        if not self.isfile() and self.size > _LARGEST_TAR_HEADER:
            raise tarfile.ReadError(f"it has a header of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def _holds_tar(path: Path) -> bool:
    with suppress(*DAMAGE), tarfile.open(path, tarinfo=_TarMember):
        return True
    return False


def _zip_members(path: Path, room: _Room) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            room.take(member.file_size)
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, archive.open(member)


def _tar_members(path: Path, room: _Room) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path, tarinfo=_TarMember) as archive:
        for member in archive:
            # Headers count too, or an archive of nothing else could expand without end.
            room.take(member.size + member.offset_data - member.offset)
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
            elif member.issym():
                raise InvalidModel(
                    f"{member.name!r} in the archive is a symbolic link; pack the files themselves "
                    "(tar --dereference)"
                )


def _normal(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _is_litter(name: str) -> bool:
    """Whether an operating system or a tool left the file, rather than the user."""
    return any(
        part.startswith("._") or part in ("__MACOSX", ".DS_Store", ".git", ".ipynb_checkpoints")
        for part in name.split("/")
    )
