"""Opens the parts of an upload, archives included, as one set of named files.

Members are written under numbers, never under their own names, so no name can reach outside.
"""

import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

from tensorkiln.errors import CompileLimit, InvalidModel

Upload: TypeAlias = dict[str, Path]
"""Each file by the relative name that the user gave it."""

MAX_ENTRIES = 100_000

_ZIP, _GZIP, _TAR, _TAR_OFFSET = b"PK\x03\x04", b"\x1f\x8b", b"ustar", 257


def head_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def unpack(parts: Upload, folder: Path, limit: int) -> Upload:
    """A lone archive stands for its members, which may come to `limit` bytes."""
    if len(parts) > 1:
        return {_normal(name): path for name, path in parts.items()}
    [path] = parts.values()
    head = head_of(path)
    if head.startswith(_ZIP):
        members = _zip_members(path)
    elif head.startswith(_TAR, _TAR_OFFSET) or (head.startswith(_GZIP) and _holds_tar(path)):
        members = _tar_members(path)
    else:
        return parts

    folder.mkdir()
    files: Upload = {}
    try:
        for count, (name, size, content) in enumerate(members):
            limit -= size
            if limit < 0 or count == MAX_ENTRIES:
                raise CompileLimit(
                    f"the archive expands past the upload limit or past {MAX_ENTRIES} files"
                )
            if not _is_litter(name := _normal(name)):
                files[name] = folder / str(count)
                with content, files[name].open("wb") as copy:
                    shutil.copyfileobj(content, copy, 1 << 20)
    # RuntimeError is what zipfile raises for a password or an unknown compression.
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, RuntimeError) as error:
        raise InvalidModel(f"the archive is cut short, damaged or locked: {error}") from None
    return files


def _holds_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except (EOFError, zlib.error):
        return False


def _zip_members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(("/", "\\")):
                yield member.filename, member.file_size, archive.open(member)


def _tar_members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, member.size, content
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
