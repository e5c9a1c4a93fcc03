"""Loads the models that lie in a folder, as if each had been uploaded."""

import logging
from pathlib import Path

from tensorkiln.documents import Options, check_name, recipe_of
from tensorkiln.errors import KilnError
from tensorkiln.store import Store
from tensorkiln.store.intake import intake

log = logging.getLogger(__name__)

# These only tell models from the notes and scripts beside them; the content decides the format.
_SUFFIXES = (
    *(".onnx", ".onnxtxt", ".onnxjson", ".txtpb", ".textproto"),
    *(".pb", ".pbtxt", ".graphdef", ".keras", ".h5", ".hdf5", ".tflite", ".pt", ".pt2", ".jit"),
    *(".zip", ".tar", ".tar.gz", ".tgz"),
)


def load_folder(store: Store, folder: Path) -> list[tuple[str, int]]:
    """Return the name and number of each model's version. A bad file does not stop the rest."""
    loaded: dict[str, int] = {}
    for path in sorted(folder.iterdir()):
        suffix = next((end for end in _SUFFIXES if path.name.lower().endswith(end)), None)
        if suffix is None or path.name.startswith("."):
            continue
        name = path.name[: -len(suffix)]
        try:
            if name in loaded:
                raise KilnError(f"another file already goes by the name {name!r}")
            loaded[name] = _load(store, check_name(name), path)
        except (KilnError, OSError) as error:
            log.error("%s was not loaded: %s", path, error)
    return list(loaded.items())


def _load(store: Store, name: str, path: Path) -> int:
    # What exporters call the external data of model.onnx.
    weights = [path.with_name(path.name + end) for end in ("_data", ".data")]
    with intake(store) as upload:
        for part in (path, *filter(Path.is_file, weights)):
            upload.begin("model", part.name)
            with part.open("rb") as file:
                while chunk := file.read(1 << 20):
                    upload.write(chunk)
        # An unchanged file must not displace a version that was uploaded after it.
        recipe = recipe_of(upload.parts(), Options())
        for version in store.catalog.history(name, target=""):
            if version.recipe == recipe and version.state != "failed":
                return version.number
        return upload.commit(name, Options())[0].number
