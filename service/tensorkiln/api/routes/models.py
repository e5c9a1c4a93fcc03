"""Routes that manage models: upload, list, status, download and delete."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from pydantic import Field

from tensorkiln.api.http.names import MODEL_PATHS
from tensorkiln.api.http.uploads import receive_upload
from tensorkiln.api.routes.dependencies import ModelRoute, Shared, needs, on_model
from tensorkiln.api.routes.openapi import BYTES, TAKES_UPLOAD, gives
from tensorkiln.api.routes.status import Model, Page, Status
from tensorkiln.documents import MODEL_FILE, WARMUP_FILE, Options, check_name
from tensorkiln.errors import NotFound, NotReady, StorageFull, listing
from tensorkiln.repository.layout import holds
from tensorkiln.store.intake import intake
from tensorkiln.store.versions import Version

router = APIRouter(tags=["models"])


class UploadQuery(Options, frozen=True):
    wait: bool = Field(False, description="Reply when the compile has ended")


@router.post(
    MODEL_PATHS[0],
    dependencies=needs("admin"),
    response_model=Status,
    status_code=202,
    responses={
        200: {"model": Status, "description": "The same as the newest version"},
        201: {"model": Status, "description": "Ready, with wait"},
    },
    openapi_extra=TAKES_UPLOAD,
)
async def upload(
    name: str, query: Annotated[UploadQuery, Query()], request: Request, services: Shared
) -> Response:
    """A new version: the file as the body, or multipart with `model`, `samples`, `checkpoint`."""
    check_name(name)
    options, registry = Options(**query.model_dump(exclude={"wait"})), services.registry
    # Asked again at the commit. Asking now spares a large upload that would be refused.
    routing = await asyncio.to_thread(services.store.catalog.routing, name)
    routing.check_open_to_api()
    with intake(services.store) as parts:
        await receive_upload(request, services.settings.max_upload, parts)
        # Not on the few threads that read the catalog: a transfer to S3 may take minutes.
        version, created = await run_in_threadpool(parts.commit, name, options)

    number, code = version.number, 202
    if query.wait or version.settled:
        version = await registry.settled(name, number)
        if version.error:
            code = StorageFull.status if version.error.code == StorageFull.code else 422
            return JSONResponse(version.error.model_dump() | {"version": str(number)}, code)
        code = 201 if created else 200
    status = Status.of(version, routing, registry).model_dump(mode="json")
    return JSONResponse(status, code, {"location": f"/v2/models/{name}/versions/{number}/status"})


@router.get("/v2/models", dependencies=needs("api"))
async def list_models(
    services: Shared,
    after: Annotated[str, Query(description="The `next` of the page before")] = "",
    limit: Annotated[int, Query(ge=1, le=1000, description="The most models on a page")] = 100,
) -> Page:
    """All models in the order of their names, a page at a time."""
    catalog, registry = services.store.catalog, services.registry
    page = await asyncio.to_thread(catalog.page, after, limit + 1, registry.target.id)
    for routing, _ in page:
        await registry.refresh(routing.name, routing.revision)
    models = [Model.of(routing, history, registry) for routing, history in page[:limit]]
    return Page(models=models, next=models[-1].name if len(page) > limit else None)


@on_model(router.get, "/status", "api")
async def status(route: ModelRoute, services: Shared) -> Status:
    """State, options, engine and compile report. With no version, those of the newest."""
    version = await services.registry.version(*route)
    # Whoever is told "ready" here must not be answered by the version before it.
    await services.registry.refresh(version.name)
    return Status.of(version, await services.registry.routing(version.name), services.registry)


@on_model(router.get, "/file", "admin", response_class=FileResponse, openapi_extra=gives(BYTES))
async def file(
    route: ModelRoute,
    services: Shared,
    stage: Annotated[
        Literal["source", "imported"], Query(description="The upload, or the portable ONNX")
    ] = "source",
    part: Annotated[str | None, Query(description="A file's name, or its role")] = None,
) -> FileResponse:
    """The uploaded bytes, or the portable ONNX made from them. `part` picks one of several."""
    version = await services.registry.version(*route)
    files = _source_files(version) if stage == "source" else _imported_files(version)
    chosen = next(iter(files)) if part is None else part
    if chosen not in files:
        raise NotFound(f"there is no part {chosen[:200]!r}; there are {listing(files)}")
    path = services.store.blobs.path(files[chosen])
    if not await asyncio.to_thread(services.store.blobs.is_sound, files[chosen]):
        raise NotFound(f"the stored copy of {chosen!r} is missing or damaged")
    return FileResponse(path, media_type=BYTES)


@on_model(router.delete, "", "admin")
async def delete(route: ModelRoute, services: Shared) -> dict[str, object]:
    """Delete one version or, with no version, all and their aliases. Requests in flight finish.

    It is a conflict to delete a version that an alias targets, or that `--models` holds.
    """
    catalog, folder = services.store.catalog, services.settings.models
    routing = await asyncio.to_thread(catalog.routing, route[0])
    in_folder = False
    if folder and (routing.owner == "folder" or not routing.states):
        in_folder = await asyncio.to_thread(holds, folder, routing.name)
    numbers = await asyncio.to_thread(catalog.delete, *route, in_folder=in_folder)
    await services.registry.refresh(route[0])
    for number in numbers:
        services.traffic.counters.forget(route[0], number)
    return {"name": route[0], "deleted": [str(number) for number in numbers]}


def _source_files(version: Version) -> dict[str, str]:
    """By file name, and the first of each role by the role's name too."""
    files: dict[str, str] = {}
    parts = sorted(version.parts, key=lambda part: part.role != "model")
    for part in parts:
        files.setdefault(part.filename, part.sha256)
    for part in parts:
        files.setdefault(part.role, part.sha256)
    return files


def _imported_files(version: Version) -> dict[str, str]:
    if version.state != "ready" or version.portable is None:
        absent = NotFound if version.settled else NotReady
        raise absent(f"version {version.number} is {version.state}, so it has no imported form")
    files = version.portable.files
    if MODEL_FILE not in files:
        raise NotFound(f"version {version.number} runs on {version.portable.runtime}, not as ONNX")
    return {MODEL_FILE: files[MODEL_FILE]} | {n: b for n, b in files.items() if n != WARMUP_FILE}
