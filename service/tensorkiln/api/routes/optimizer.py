"""Routes that show what a training optimizer left in an upload."""

import asyncio
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from starlette.convertors import PathConvertor, register_url_convertor

from tensorkiln.api.routes.dependencies import ModelRoute, Shared, on_model
from tensorkiln.api.routes.openapi import BYTES, gives
from tensorkiln.errors import NotFound, NotReady, listing
from tensorkiln.store.blobs import Blobs
from tensorkiln.store.versions import Version
from tensorkiln.training.document import DOCUMENT_FILE, TENSORS_FILE, OptimizerState, member_of

router = APIRouter(tags=["optimizer"])

_CHUNK = 1 << 20


class _Anything(PathConvertor):
    """A tensor's name may hold slashes and even line breaks."""

    regex = "(?s:.*)"


register_url_convertor("anything", _Anything())


class Optimizer(OptimizerState):
    name: str
    version: str


@on_model(router.get, "/optimizer", "admin")
async def optimizer(route: ModelRoute, services: Shared) -> Optimizer:
    """Hyperparameters and state tensors, also of a version that failed to compile."""
    version = await services.registry.version(*route)
    state = await asyncio.to_thread(_state_of, version, services.store.blobs)
    return Optimizer(name=version.name, version=str(version.number), **dict(state))


@on_model(
    router.get,
    "/optimizer/tensors/{tensor:anything}",
    "admin",
    response_class=StreamingResponse,
    openapi_extra=gives(BYTES),
)
async def optimizer_tensor(route: ModelRoute, tensor: str, services: Shared) -> StreamingResponse:
    """One tensor as `.npy`, bit for bit."""
    version = await services.registry.version(*route)
    file, size = await asyncio.to_thread(_open_tensor, version, tensor, services.store.blobs)
    headers = {"content-length": str(size)}
    return StreamingResponse(_chunks(file), 200, headers, BYTES)


def _state_of(version: Version, blobs: Blobs) -> OptimizerState:
    if not version.settled:
        raise NotReady(f"version {version.number} is {version.state}; ask again when that ends")
    if (sha256 := version.artefact(DOCUMENT_FILE)) is None:
        return OptimizerState(notes=["the compile did not get to look for optimizer state"])
    if not blobs.is_sound(sha256):
        raise _damaged()
    return OptimizerState.model_validate_json(blobs.path(sha256).read_bytes())


def _open_tensor(version: Version, name: str, blobs: Blobs) -> tuple[IO[bytes], int]:
    sha256 = version.artefact(TENSORS_FILE)
    if sha256 and (opened := _open_member(blobs.fetch(sha256), member_of(name))):
        return opened
    state = _state_of(version, blobs)
    tensors = [*state.state, *state.accumulators]
    if name in [each.name for each in tensors] + [each.name for each in state.hyperparameters]:
        raise NotFound(f"the upload names {name[:200]!r}, but holds no tensor of values for it")
    stored = (each.name for each in tensors if each.stored)
    raise NotFound(f"there is no optimizer tensor {name[:200]!r}; there are {listing(stored)}")


def _open_member(path: Path, member: str) -> tuple[IO[bytes], int] | None:
    """The archive may be huge, so the member's own checksum is checked and not the blob's hash."""
    try:
        with zipfile.ZipFile(path) as archive:
            if member not in archive.namelist():
                return None
            size = sum(map(len, _chunks(archive.open(member))))
            return archive.open(member), size
    except (FileNotFoundError, zipfile.BadZipFile):
        raise _damaged() from None


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _damaged() -> NotFound:
    return NotFound("the stored optimizer state is missing or damaged")
