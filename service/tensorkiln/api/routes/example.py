"""A request that is known to run. Shapes and datatypes alone do not tell what a model accepts."""

import asyncio

import orjson
from fastapi import APIRouter, Response

from tensorkiln.api.routes.dependencies import ModelRoute, Shared, on_model
from tensorkiln.documents import WARMUP_FILE
from tensorkiln.errors import NotFound
from tensorkiln.protocols.json_tensors import to_json_with_non_finite
from tensorkiln.store.blobs import Blobs
from tensorkiln.store.versions import Version
from tensorkiln.tensors import DATATYPES, Tensors, load_inputs

router = APIRouter(tags=["inference"])


# The inputs may come from the upload, which only the admin key may read.
@on_model(router.get, "/example", "admin")
async def example(route: ModelRoute, services: Shared) -> Response:
    """A body for `infer`: the first inputs that the model took when it was compiled."""
    endpoint = await services.registry.resolve(route)
    version = await services.registry.version(endpoint.name, endpoint.number)
    body = await asyncio.to_thread(_request_for, version, services.store.blobs)
    return Response(body, media_type="application/json")


def _known_inputs(version: Version, blobs: Blobs) -> Tensors:
    assert version.portable
    blob = version.portable.files.get(WARMUP_FILE)
    if blob is None or not blobs.is_sound(blob):
        raise NotFound("no inputs are known to run on this version; upload some as `samples`")
    own, binding = load_inputs(blobs.path(blob), version.portable.signature), version.binding()
    shown = binding.as_sent(own) if binding else own
    if shown is None:
        raise NotFound("the inputs that are known to run do not fit the model's configuration")
    return shown


def _request_for(version: Version, blobs: Blobs) -> bytes:
    inputs = [
        {
            "name": name,
            "datatype": DATATYPES[array.dtype],
            "shape": array.shape,
            "data": to_json_with_non_finite(array),
        }
        for name, array in _known_inputs(version, blobs).items()
    ]
    return orjson.dumps({"inputs": inputs}, option=orjson.OPT_SERIALIZE_NUMPY)
