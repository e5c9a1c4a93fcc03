"""Imports the files of a Triton model that came in a request. The name belongs to the API."""

from pathlib import Path
from typing import Any

from tensorkiln.documents import check_name
from tensorkiln.errors import InvalidRequest
from tensorkiln.facade import Facade
from tensorkiln.repository import layout
from tensorkiln.repository.config import Config, inside
from tensorkiln.repository.reading import parts_of, staged
from tensorkiln.store import Store
from tensorkiln.store.disk import reporting_full
from tensorkiln.store.intake import MAX_PARTS
from tensorkiln.store.versions import Draft


def import_files(
    store: Store, name: str, document: dict[str, Any] | None, files: dict[str, bytes], limit: int
) -> list[int]:
    """`files` go by their paths in the model's folder. Return the numbers of the versions.

    A version gets the number of its folder if that is above all used so far, and else the next.
    """
    store.catalog.routing(check_name(name)).check_open_to_api()
    with reporting_full(), store.blobs.scratch() as scratch:
        folder = Path(scratch, name)
        _write(folder, files)
        config = Config(folder, document)
        folders, left_out = layout.version_folders(folder)
        chosen = list(filter(config.admits, folders))[: config.most_versions]
        if not chosen:
            raise InvalidRequest("no file is in a version's folder, as 'file:1/model.onnx' is")
        facade = config.facade
        if notes := config.notes + left_out:
            facade = (facade or Facade()).model_copy(update={"notes": tuple(notes)})

        # All are read before any is added, so that a refusal changes nothing.
        sources = {n: layout.version_source(folders[n], config) for n in reversed(chosen)}
        drafts = {
            number: Draft(
                options=config.options(source.model.name),
                parts=parts_of(source, limit),
                facade=facade,
            )
            for number, source in sources.items()
        }
        present = {(each.number, each.recipe) for each in store.catalog.history(name)}
        numbers = []
        for number, draft in drafts.items():
            # The last has to end up the newest, even if its bytes are there already.
            if number == chosen[0] or (number, draft.recipe) not in present:
                with staged(store, sources[number], draft.parts) as copies:
                    numbers.append(store.catalog.add(name, draft, copies, number)[0].number)
        return numbers


def _write(folder: Path, files: dict[str, bytes]) -> None:
    if len(files) > MAX_PARTS:
        raise InvalidRequest(f"a model may have at most {MAX_PARTS} files")
    folder.mkdir()
    for name, content in files.items():
        path = inside(folder, name)
        try:
            with reporting_full():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        except (OSError, UnicodeError):
            raise InvalidRequest(f"{name[:200]!r} cannot be the path of a file") from None
