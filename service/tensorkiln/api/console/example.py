"""A request that is known to run. Shapes and datatypes alone do not tell what a model accepts."""

import asyncio

import orjson
from fastapi import APIRouter, Response

from tensorkiln.api.context import MODEL_PATHS, ModelRoute, Shared, needs
from tensorkiln.documents import WARMUP_FILE, Portable
from tensorkiln.errors import NotFound
from tensorkiln.protocols.json_tensors import to_json_with_non_finite
from tensorkiln.store.blobs import Blobs
from tensorkiln.tensors import DATATYPES, load_inputs

router = APIRouter(tags=["inference"])


async def example(route: ModelRoute, services: Shared) -> Response:
    """A body for `infer`: the first inputs that the model took when it was compiled."""
    endpoint = await services.registry.resolve(route)
    version = await services.registry.version(endpoint.name, endpoint.number)
    assert version.portable
    body = await asyncio.to_thread(_request_for, version.portable, services.store.blobs)
    return Response(body, media_type="application/json")


def _request_for(portable: Portable, blobs: Blobs) -> bytes:
    blob = portable.files.get(WARMUP_FILE)
    if blob is None or not blobs.is_sound(blob):
        raise NotFound("no inputs are known to run on this version; upload some as `samples`")
    inputs = [
        {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
            "data": to_json_with_non_finite(array),
        }
        for name, array in load_inputs(blobs.path(blob), portable.signature).items()
    ]
    return orjson.dumps({"inputs": inputs}, option=orjson.OPT_SERIALIZE_NUMPY)


for path in MODEL_PATHS:
    # The inputs may come from the upload, which only the admin key may read.
    router.get(f"{path}/example", dependencies=needs("admin"))(example)
