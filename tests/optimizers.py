"""Asks a server for optimizer state, and checks the answer against NumPy."""

import io
from urllib.parse import quote
from uuid import uuid4

import numpy as np
import pytest

from tensorkiln.tensors import DATATYPES


def inspect(server, model=None, ends="ready", **options):
    """Upload a model; return its path and its optimizer document."""
    name = uuid4().hex
    reply = server.upload(model, name, **options)
    assert reply.status_code == {"ready": 201, "failed": 422}[ends], reply.text
    path = f"/v2/models/{name}"
    return path, server.http.get(f"{path}/optimizer").raise_for_status().json()


def download(server, path, name):
    reply = server.http.get(f"{path}/optimizer/tensors/{quote(name, safe='')}")
    return np.load(io.BytesIO(reply.raise_for_status().content))


def roles(entries):
    return {entry["name"]: (entry["kind"], entry["parameter"]) for entry in entries}


def values(document):
    return {entry["kind"]: entry["value"] for entry in document["hyperparameters"]}


def assert_holds(server, path, document, tensors):
    """The document's state is just these tensors."""
    assert {entry["name"] for entry in document["state"]} == set(tensors)
    for entry in document["state"]:
        array = np.asarray(tensors[entry["name"]])
        assert (entry["datatype"], entry["shape"]) == (DATATYPES[array.dtype], list(array.shape))
        copy = download(server, path, entry["name"])
        assert (copy.shape, copy.tobytes()) == (array.shape, array.tobytes())
        assert copy.dtype == array.dtype or entry["datatype"] == "BF16"

        finite = array[np.isfinite(array)].astype(float)
        assert entry["non_finite"] == array.size - finite.size
        figures = [entry[key] for key in ("min", "max", "mean", "norm")]
        if not finite.size:
            assert (figures, entry["histogram"]) == ([None] * 4, None)
            continue
        expected = [finite.min(), finite.max(), finite.mean(), np.linalg.norm(finite)]
        assert figures == pytest.approx(expected, rel=1e-9)
        edges, counts = entry["histogram"]["edges"], entry["histogram"]["counts"]
        assert (edges[0], edges[-1], sum(counts)) == (finite.min(), finite.max(), finite.size)
        assert counts == np.histogram(finite, edges)[0].tolist()
