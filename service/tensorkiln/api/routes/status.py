"""The documents that describe versions to clients."""

from typing import Literal, Self

from pydantic import BaseModel

from tensorkiln.documents import EngineInfo, Part, Problem, State, digest_of
from tensorkiln.report import Report, Verification
from tensorkiln.serving.registry import Registry
from tensorkiln.store.routing import Routing, Weights
from tensorkiln.store.versions import Version


class EngineStatus(EngineInfo, frozen=True):
    cached: bool


class SignatureStatus(BaseModel):
    name: str
    state: State
    error: Problem | None
    engine: EngineInfo | None
    verification: Verification | None

    @classmethod
    def of(cls, extra: Version, registry: Registry) -> Self:
        return cls(
            name=extra.signature_name,
            state=extra.state,
            error=extra.error,
            engine=registry.engine_of(extra),
            verification=extra.build.report.verification if extra.build else None,
        )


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
    other_signatures: list[SignatureStatus]
    """Those of a SavedModel that a request has to name. One that fails leaves the rest serving."""
    notes: list[str]
    """What in the model's folder is not served as it is written, and why."""

    @classmethod
    def of(cls, version: Version, routing: Routing, registry: Registry) -> Self:
        engine, binding = registry.engine_of(version), version.binding()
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
            other_signatures=[
                SignatureStatus.of(each, registry) for each in version.extras.values()
            ],
            notes=routing.notes + (binding.notes if binding else []),
        )


class Alias(BaseModel):
    weights: dict[str, int | float]
    """By version. Each gets its weight's share of the sum."""


def shown_weights(weights: Weights) -> dict[str, int | float]:
    return {str(n): int(weight) if weight % 1 == 0 else weight for n, weight in weights.items()}


class Model(BaseModel):
    name: str
    versions: list[Status]
    aliases: dict[str, Alias]
    source: Literal["api", "folder"]
    """A model from the folder of `--models` takes no uploads."""
    unloaded: bool
    notes: list[str]
    """What in its folder is not served as written. It may have no version at all."""

    @classmethod
    def of(cls, routing: Routing, history: list[Version], registry: Registry) -> Self:
        return cls(
            name=routing.name,
            versions=[Status.of(version, routing, registry) for version in history],
            aliases={
                alias: Alias(weights=shown_weights(weights))
                for alias, weights in sorted(routing.aliases.items())
            },
            source="folder" if routing.owner == "folder" else "api",
            unloaded=routing.unloaded,
            notes=routing.notes,
        )


class Page(BaseModel):
    models: list[Model]
    next: str | None
    """Pass it as `after` for the next page. Null on the last."""
