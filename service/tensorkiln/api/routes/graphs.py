"""The route that shows a model's graph."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from tensorkiln.api.gallery import Gallery
from tensorkiln.api.http.names import VERSION_HEADER
from tensorkiln.api.routes.dependencies import ModelRoute, Shared, on_model
from tensorkiln.api.routes.openapi import gives
from tensorkiln.errors import InvalidRequest, NotFound, NotReady
from tensorkiln.graph.document import Stage, file_of
from tensorkiln.graph.view import Format, View
from tensorkiln.store.blobs import Damaged
from tensorkiln.store.versions import Version

router = APIRouter(tags=["graphs"])

_MEDIA_TYPES: dict[Format, str] = {
    "json": "application/json",
    "dot": "text/vnd.graphviz",
    "svg": "image/svg+xml",
    "png": "image/png",
    "pdf": "application/pdf",
}
_STAGES: tuple[Stage, ...] = ("optimized", "imported", "source")


class GraphQuery(BaseModel, extra="forbid"):
    stage: Stage | None = Field(
        None, description="The default is `optimized`, or the last that a failed compile reached"
    )
    format: Format = Field("json", description="Data, or a drawing")
    first: int = Field(0, ge=0, lt=2**31, description="The first op, counted in execution order")
    last: int | None = Field(None, ge=0, lt=2**63, description="The first op to leave out")
    names: bool = Field(False, description="Write the names of nodes and tensors in a drawing")
    scope: int = Field(0, ge=0, lt=2**31, description="Show the inside of this folded scope")
    reveal: int | None = Field(None, ge=0, lt=2**31, description="Unfold the way to this node")
    boxes: int | None = Field(
        None, ge=1, le=5000, description="Fold a drawing to about this many boxes"
    )


_gallery = Gallery()


@on_model(router.get, "/graph", "admin", openapi_extra=gives(*_MEDIA_TYPES.values()))
async def graph(
    route: ModelRoute, query: Annotated[GraphQuery, Query()], services: Shared
) -> Response:
    """The model's nodes and edges at one stage of its compile, as data or as a drawing."""
    if query.last is not None and query.first > query.last:
        raise InvalidRequest(f"first={query.first} lies after last={query.last}")
    version = await services.registry.version(*route)
    stage, blob = _find(version, query.stage)
    view, blobs = View(stage, **query.model_dump(exclude={"stage"})), services.store.blobs
    try:
        content = await _gallery.picture(blobs, blob, view)
    except Damaged:
        raise NotFound(f"the stored {stage} graph is missing or damaged") from None
    if view.format == "json":
        # Two objects are joined as text, because parsing a large graph would hold up inference.
        about = {"name": version.name, "version": str(version.number), "stage": stage}
        content = b",".join([msgspec.json.encode(about)[:-1], memoryview(content)[1:]])
    headers = {VERSION_HEADER: str(version.number), "tensorkiln-stage": stage}
    return Response(content, media_type=_MEDIA_TYPES[view.format], headers=headers)


def _find(version: Version, asked: Stage | None) -> tuple[Stage, str]:
    blobs = {stage: blob for stage in _STAGES if (blob := version.artefact(file_of(stage)))}
    stage = asked or next(iter(blobs), "source")
    if stage in blobs:
        return stage, blobs[stage]
    if not version.settled:
        raise NotReady(f"version {version.number} is {version.state}, so it has no graph yet")
    others = f"; ask for stage={' or '.join(blobs)}" if blobs else ""
    raise NotFound(f"version {version.number} ({version.state}) has no {stage} graph{others}")
