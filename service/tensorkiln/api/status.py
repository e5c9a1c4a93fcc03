"""The documents that describe versions to clients."""

from typing import Self

from pydantic import BaseModel

from tensorkiln.documents import EngineInfo, Part, Problem, State, digest_of
from tensorkiln.report import Report
from tensorkiln.store.catalog import Version


class EngineStatus(EngineInfo, frozen=True):
    cached: bool


class Status(BaseModel):
    name: str
    version: str
    state: State
    stage: str | None
    """The stage that a compile in progress has reached."""
    format: str | None
    sha256: str
    size: int
    created_at: str
    options: dict[str, object]
    parts: list[Part]
    error: Problem | None
    engine: EngineStatus | None
    report: Report | None

    @classmethod
    def of(cls, version: Version, engine: EngineInfo | None) -> Self:
        models = [part for part in version.parts if part.role == "model"]
        digests = sorted(part.sha256 for part in models)
        cached = version.cached and version.build is not None
        return cls(
            **version.model_dump(
                include={"name", "state", "stage", "format", "created_at", "parts", "error"}
            ),
            version=str(version.number),
            sha256=digests[0] if len(digests) == 1 else digest_of(digests),
            size=sum(part.size for part in models),
            options=version.options.model_dump(exclude_defaults=True),
            engine=EngineStatus(**dict(engine), cached=cached) if engine else None,
            report=version.build.report if engine and version.build else version.report,
        )


class Model(BaseModel):
    name: str
    versions: list[Status]
    aliases: dict[str, object] = {}


class Page(BaseModel):
    models: list[Model]
    next: str | None
    """Pass it as `after` for the next page. Null on the last."""
