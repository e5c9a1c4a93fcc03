"""Finds the models in a folder, and the files of each version. It opens no model file.

NAME.onnx                          a loose file
NAME/saved_model.pb                a loose SavedModel
NAME/config.pbtxt, NAME/1/model.*  Triton
NAME/1/saved_model.pb              TensorFlow Serving
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tensorkiln.documents import digest_of
from tensorkiln.errors import InvalidModel, listing
from tensorkiln.repository.config import CONFIG_FILE, Config, inside
from tensorkiln.store.intake import MAX_PARTS
from tensorkiln.store.routing import number_of

# These only tell models from the notes and scripts beside them; the content decides the format.
_SUFFIXES = (
    *(".onnx", ".onnxtxt", ".onnxjson", ".txtpb", ".textproto", ".savedmodel"),
    *(".pb", ".pbtxt", ".graphdef", ".keras", ".h5", ".hdf5", ".tflite", ".pt", ".pt2", ".jit"),
    *(".zip", ".tar", ".tar.gz", ".tgz"),
)
_SAVED_MODEL = ("saved_model.pb", "saved_model.pbtxt")
_NOT_WEIGHTS = (*_SUFFIXES, ".txt", ".md", ".json", ".yaml", ".yml", ".py", ".log", ".tmp", ".part")
# TensorFlow never reads it: it holds the requests that TensorFlow Serving warms up with.
_WARMUP_FOLDER = "assets.extra"


@dataclass(frozen=True)
class Stamp:
    """Changes whenever some files do."""

    digest: str
    changed_at: float

    @classmethod
    def of(cls, paths: list[Path], root: Path) -> "Stamp":
        states = {os.path.relpath(path, root): path.stat() for path in paths}
        # The change time too, since a copy may keep both the size and the modification time.
        marks = {name: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states.items()}
        return cls(digest_of(marks), max((each.st_ctime for each in states.values()), default=0))


@dataclass(frozen=True)
class Source:
    """The files of one version."""

    model: Path
    files: dict[str, Path]
    """By their names as parts of an upload."""

    def stamp(self) -> str:
        return Stamp.of(list(self.files.values()), self.model.parent).digest


def holds(root: Path, name: str) -> bool:
    try:
        return any(map(stamp_of, find_models(root).get(name, ())))
    except OSError:
        return False


def find_models(root: Path) -> dict[str, list[Path]]:
    """The paths that go by each name. More than one is a mistake. An unreadable folder has none."""
    root = Path(os.path.normpath(root.absolute()))
    found: dict[str, list[Path]] = {}
    try:
        for path in _visible(root):
            if (name := path.name if path.is_dir() else _stem(path)) and path.name != CONFIG_FILE:
                found.setdefault(name, []).append(path)
        beside = (path for paths in found.values() for path in paths)
        if any(map(_holds_model, _numbered(root))) and not any(map(_stands_alone, beside)):
            # As TensorFlow Serving's --model_base_path, it is the folder of one model.
            return {root.name: [root]}
    except OSError:
        return {}
    return found


def stamp_of(path: Path) -> Stamp | None:
    """Of all that an import of the model would read. None if there is no model."""
    if not path.is_dir():
        files = list(_loose(path).files.values())
    elif numbered := _numbered(path):
        files = [each for each in _visible(path) if each.is_file()]
        files += (file for folder in numbered for file in (folder, *_walk(folder)))
    elif _holds_model(path) or (path / CONFIG_FILE).exists():
        files = list(_walk(path))
    else:
        return None
    return Stamp.of(files, path)


def loose_source(path: Path) -> Source | None:
    """The model, if it has no numbered versions."""
    if not path.is_dir():
        return _loose(path)
    return _whole(path) if _is_saved_model(path) else None


def version_folders(path: Path) -> tuple[dict[int, Path], list[str]]:
    """By number, newest first; and why others are left out."""
    found: dict[int, Path] = {}
    notes = []
    # Of 1 and 001, it is 1 that Triton reads.
    for folder in sorted(_numbered(path), key=lambda folder: len(folder.name)):
        number = number_of(folder.name.lstrip("0"))
        if number is None or number in found:
            why = (
                f"another folder is version {number}"
                if number
                else "versions are 1 to 18 digits, from 1 up"
            )
            notes.append(f"the folder {folder.name!r} is left out: {why}")
        else:
            found[number] = folder
    return dict(sorted(found.items(), reverse=True)), notes


def version_source(folder: Path, config: Config) -> Source:
    named = (inside(folder, name) for name in config.file_names)
    model = next(filter(Path.exists, named), None)
    if model is None:
        if config.names_its_file:
            raise InvalidModel(f"its folder has no {listing(config.file_names)}")
        model = folder if _is_saved_model(folder) else _only_model(folder)
    if model.is_dir():
        return _whole(model)
    if not model.is_file():
        raise InvalidModel(f"{model.name!r} is not a regular file")
    beside = _visible(model.parent) if model.suffix == ".onnx" else []
    # An ONNX file may keep its weights beside it, under any names.
    weights = [
        each for each in beside if each.is_file() and not each.name.lower().endswith(_NOT_WEIGHTS)
    ]
    return Source(model, {each.name: each for each in (model, *weights)})


def _only_model(folder: Path) -> Path:
    models = [path for path in _visible(folder) if _stem(path)]
    if not models:
        raise InvalidModel("its folder holds no ONNX, TensorFlow or PyTorch model")
    if len(models) > 1:
        raise InvalidModel(
            f"its folder holds {listing(path.name for path in models)}; "
            f"name one as default_model_filename in {CONFIG_FILE}"
        )
    return models[0]


def _loose(path: Path) -> Source:
    # What exporters call the external data of model.onnx.
    weights = (path.with_name(path.name + end) for end in ("_data", ".data"))
    return Source(path, {each.name: each for each in (path, *filter(Path.is_file, weights))})


def _whole(folder: Path) -> Source:
    files = {path.relative_to(folder).as_posix(): path for path in _walk(folder)}
    return Source(
        folder, {name: path for name, path in files.items() if not name.startswith(_WARMUP_FOLDER)}
    )


def _walk(folder: Path) -> Iterator[Path]:
    """Links are followed, as volumes are made of them. The bound ends any loop among them."""
    for parent, folders, names in islice(os.walk(folder, followlinks=True), MAX_PARTS):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _visible(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=str)


def _numbered(folder: Path) -> list[Path]:
    digits = (path for path in _visible(folder) if path.name.isascii() and path.name.isdigit())
    return list(filter(Path.is_dir, digits))


def _stem(path: Path) -> str | None:
    suffix = next((end for end in _SUFFIXES if path.name.lower().endswith(end)), None)
    return path.name[: -len(suffix)] if suffix and not _is_special(path) else None


def _is_special(path: Path) -> bool:
    """Opening a pipe or a device could block for ever."""
    return not (path.is_file() or path.is_dir())


def _is_saved_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _SAVED_MODEL)


def _stands_alone(path: Path) -> bool:
    """Whether it is a model, and could not be a version of one."""
    return not path.is_dir() or bool(_numbered(path))


def _holds_model(folder: Path) -> bool:
    return any(_stem(path) in ("model", "saved_model") for path in _visible(folder))
