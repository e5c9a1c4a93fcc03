"""Opens the parts of an upload, archives included, as one set of named files.

Members are written under numbers, never under their own names, so no name can reach outside.
"""

import posixpath
import re
import zipfile
from pathlib import Path
from typing import TypeAlias

from tensorkiln.documents import UploadLimits
from tensorkiln.errors import InvalidModel
from tensorkiln.formats import archives
from tensorkiln.formats.archives import DAMAGE, GZIP, TAR, ZIP, Room

Upload: TypeAlias = dict[str, Path]
"""Each file by the relative name that the user gave it."""

PREAMBLE = rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+"
"""What may come first in each of the text formats: a byte-order mark, blank lines and comments."""


def head_of(path: Path) -> bytes:
    """Enough to reach past a licence at the top of a text."""
    with path.open("rb") as file:
        return file.read(1 << 16)


def refuse_oversized_zips(upload: Upload, limits: UploadLimits) -> None:
    """This also covers the formats that are zips, which a framework unpacks."""
    room = Room(limits)
    for path in upload.values():
        if re.match(ZIP, head_of(path)):
            archives.measure_zip(path, room)


def unpack(parts: Upload, folder: Path, limits: UploadLimits) -> Upload:
    """A lone archive stands for its members. Archives within it are left as they are."""
    if len(parts) > 1:
        return {_normal(name): path for name, path in parts.items()}
    [path] = parts.values()
    head = head_of(path)
    if re.match(ZIP, head):
        members = archives.zip_members(path)
    elif re.match(TAR, head):
        members = archives.tar_members(path, Room(limits), gzipped=False)
    elif re.match(GZIP, head) and archives.holds_tar(path):
        members = archives.tar_members(path, Room(limits), gzipped=True)
    else:
        return parts

    folder.mkdir()
    files: Upload = {}
    try:
        for count, (name, content) in enumerate(members):
            if _is_litter(name := _normal(name)):
                continue
            if not isinstance(content, str):
                files[name] = folder / str(count)
                with files[name].open("wb") as copy:
                    copy.writelines(content)
            elif twin := files.get(_normal(content)):
                files[name] = twin
    except DAMAGE as error:
        raise InvalidModel(f"the archive is cut short, damaged or locked: {error}") from None
    return files


def pack(files: dict[str, Path], file: Path) -> Path:
    with zipfile.ZipFile(file, "w") as archive:
        for name, path in files.items():
            archive.write(path, name)
    return file


def _normal(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _is_litter(name: str) -> bool:
    """Whether an operating system or a tool left the file, rather than the user."""
    return any(
        part.startswith("._") or part in ("__MACOSX", ".DS_Store", ".git", ".ipynb_checkpoints")
        for part in name.split("/")
    )
