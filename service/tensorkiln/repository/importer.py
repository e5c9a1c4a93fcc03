"""Takes the files of one version into the catalog, and reads them as seldom as it can."""

import logging

from tensorkiln.documents import Options, Part
from tensorkiln.errors import (
    CompileLimit,
    Conflict,
    DeviceUnavailable,
    FormatNotInstalled,
    StorageFull,
)
from tensorkiln.facade import Facade
from tensorkiln.repository.config import CONFIG_FILE
from tensorkiln.repository.layout import Source
from tensorkiln.repository.reading import StillChanging, parts_of, staged
from tensorkiln.store import Store
from tensorkiln.store.versions import Draft, Version

log = logging.getLogger(__name__)

# A compile that failed for one of these may pass after a restart, and is tried once more.
_NOT_THE_MODELS_FAULT = {
    kind.code for kind in (CompileLimit, DeviceUnavailable, FormatNotInstalled, StorageFull)
}


class Importer:
    """For one numbered folder, or with no number for a loose file.

    It overrides the catalog only once for each change that it sees in the files. Replicas may hold
    different folders for a while, as in a rolling upgrade, and would otherwise undo each other's
    work for ever.
    """

    def __init__(self, store: Store, name: str, number: int | None, max_upload: int) -> None:
        self._store, self._name, self._number = store, name, number
        self._max_upload = max_upload
        self._hashed: tuple[str, list[Part]] | None = None
        self._acted_on: Draft | None = None

    def draft(
        self, source: Source, options: Options, facade: Facade | None, present: Version | None
    ) -> Draft:
        """Files that were hashed before, by any process, are not read again."""
        stamp = source.stamp()
        if present and present.stamp == stamp:
            self._hashed = stamp, present.parts
        elif self._hashed is None or self._hashed[0] != stamp:
            parts = parts_of(source, self._max_upload)
            if source.stamp() != stamp:
                raise StillChanging
            self._hashed = stamp, parts
        return Draft(options=options, parts=self._hashed[1], facade=facade, stamp=stamp)

    def take(self, source: Source, draft: Draft, present: Version | None) -> None:
        """`present` is the version that has this number, or for a loose file the newest."""
        # Clients may have pinned the number, so what it answers must not change.
        frozen = self._number is not None and present is not None and present.state == "ready"
        if present is None:
            self._put(source, draft, over=None)
        elif draft != self._acted_on:
            if _needs_no_compile(present, draft):
                if (present.stamp, present.facade) != (draft.stamp, draft.facade):
                    self._store.mirror.amend(present, draft)
            elif not frozen:
                self._put(source, draft, over=present)
        self._acted_on = draft
        if present and frozen:
            _check_unchanged(present, draft)

    def _put(self, source: Source, draft: Draft, over: Version | None) -> None:
        mirror = self._store.mirror
        if self._number is not None:
            # Asked again in the write. Asking now spares a copy of files that would be refused.
            mirror.check_number(self._name, self._number, draft.parts)
        with staged(self._store, source, draft.parts) as files:
            if not mirror.put(self._name, self._number, draft, files, over):
                raise StillChanging
        log.info("--models: imported %s", source.model)


def _needs_no_compile(present: Version, draft: Draft) -> bool:
    if present.state == "ready":
        return present.content == draft.content
    worth_another_try = present.error and present.error.code in _NOT_THE_MODELS_FAULT
    return present.recipe == draft.recipe and not worth_another_try


def _check_unchanged(present: Version, draft: Draft) -> None:
    if present.content != draft.content:
        raise Conflict(
            "its files have changed, but it keeps serving as it was imported; "
            "put the new ones under a new number"
        )
    if present.recipe != draft.recipe:
        raise Conflict(
            f"it was compiled under an earlier {CONFIG_FILE}; copy it to a new number to "
            "compile it under this one"
        )
