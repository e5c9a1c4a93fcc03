"""The Python client, blocking and async, against a real server."""

import asyncio
import io
import itertools
import os
import subprocess
import sys
import tarfile
import tracemalloc
import types
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tensorkiln import errors
from tensorkiln.client import AsyncClient, Client, UploadOptions, documents
from tensorkiln.documents import Options
from tests.clients import CLIENTS
from tests.networks import scale, text
from tests.stand import Stand

FAHRENHEIT = Path(__file__).parent.parent / "models/fahrenheit.onnxtxt"
DIGITS = FAHRENHEIT.with_name("digits.onnx")
_serial = itertools.count()
DOUBLE = scale(2).SerializeToString()


@pytest.fixture(params=CLIENTS)
def client(request, server):
    with request.param(server.url) as own:
        yield own


@pytest.fixture
def blocking(server):
    with Client(server.url) as own:
        yield own


@pytest.fixture
def name():
    return f"client-{next(_serial)}"


def test_a_model_from_upload_to_delete(client, name):
    seen = []
    status = client.upload(name, FAHRENHEIT, output="scaled", promote=True, progress=seen.append)
    assert (status["state"], status["options"]) == ("ready", {"output": ["scaled"]})
    last = [each for each in seen if each.stage == "uploading"][-1]
    assert last.sent == last.total > FAHRENHEIT.stat().st_size
    assert client.upload(name, FAHRENHEIT, wait=False)["version"] == "2"
    assert client.wait(name)["state"] == "ready"

    outputs = client.infer(name, {"celsius": np.float32([0, 100])})
    assert (outputs.version, outputs["fahrenheit"].tolist()) == ("2", [32, 212])
    assert outputs["fahrenheit"].flags.writeable
    assert client.infer(name, [10], version=1)["scaled"].tolist() == [18]

    assert client.set_alias(name, "default", 1)["previous"] is None
    assert client.infer(name, [10]).version == "1"
    assert client.set_alias(name, "default", {1: 0, 2: 5})["previous"] == {"weights": {"1": 100}}
    assert client.aliases(name) == {"default": {"1": 0, "2": 5}}
    client.delete_alias(name, "default")

    assert "Mul" in [node["op"] for node in client.graph(name, stage="source")["nodes"]]
    assert client.drawing(name, format="dot").startswith(b"digraph")
    assert client.delete(name, 1) == ["1"]
    assert client.delete(name) == ["2"]
    assert name not in [each["name"] for each in client.models()]


def test_every_kind_of_array_comes_back_bit_for_bit(client):
    arrays = {
        "float": np.array([[np.nan, -0.0, np.inf], [1e-45, 2, 3]], ">f4").T,
        "bfloat16": np.array([[1.5]], ml_dtypes.bfloat16),
        "uint64": np.array([[2**64 - 1]], np.uint64),
        "bool": np.array([[True, False]]),
        "int8": np.zeros((0, 3), np.int8),
        "double": np.random.default_rng(0).random((700, 700)),
    }
    inputs, outputs = (", ".join(f"{t}[?,?] {side}{t}" for t in arrays) for side in "xy")
    body = " ".join(f"y{t} = Identity(x{t})" for t in arrays)
    client.upload(
        "client-echo", text(f"({inputs}) => ({outputs}) {{{body}}}").encode(), optimize="none"
    )
    answer = client.infer("client-echo", {f"x{t}": array for t, array in arrays.items()})
    for kind, array in arrays.items():
        native = array.astype(array.dtype.newbyteorder("="))
        got = answer[f"y{kind}"]
        assert (got.dtype, got.shape, got.tobytes()) == (
            native.dtype,
            array.shape,
            native.tobytes(),
        )


def test_text_goes_as_str_or_as_bytes(blocking, name):
    blocking.upload(name, text("(string[N] x) => (string[N] y) {y = Identity(x)}").encode())
    texts = ["é\0x", ""]
    for form in (texts, np.array(texts), np.array([each.encode() for each in texts])):
        assert blocking.infer(name, {"x": form})["y"].tolist() == texts


def test_errors_are_the_servers_own(client, name):
    with pytest.raises(errors.UnknownFormat) as failed:
        client.upload(name, b"not a model")
    assert (failed.value.status, failed.value.version) == (422, "1")
    with pytest.raises(errors.NotFound) as missing:
        client.status("client-absent")
    assert missing.value.code == "not_found"
    assert missing.value.request_id
    with pytest.raises(errors.InvalidRequest, match="no such option"):
        client.upload(name, FAHRENHEIT, optimise="all")


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": np.zeros(1)}, "expected FP32"),
        ({"x": np.zeros(1, complex)}, "no datatype for complex128"),
        ({"x": np.array([None])}, "expected numbers"),
        ({"z": [1]}, "takes 'x'"),
        ([[1], [2, 3]], "ragged"),
        (["1.5"], "expected a number"),
        ([1e40], "out of range"),
    ],
)
def test_inputs_are_never_quietly_converted(blocking, inputs, words):
    blocking.upload("client-double", DOUBLE)
    with pytest.raises(errors.InvalidTensor, match=words):
        blocking.infer("client-double", inputs)


@pytest.mark.parametrize("odd", ["..", ".", "", "1/..", "?", "#", "../.."])
def test_an_odd_version_or_alias_deletes_nothing(blocking, odd):
    blocking.upload("client-double", DOUBLE)
    for delete in (blocking.delete, blocking.delete_alias):
        with pytest.raises(errors.KilnError):
            delete("client-double", odd)
    assert blocking.status("client-double")["version"] == "1"


def test_every_upload_option_has_a_keyword():
    assert set(UploadOptions.__annotations__) == set(Options.model_fields)


def test_external_data_is_found_beside_the_file_or_in_its_folder(blocking, server, name, tmp_path):
    path = tmp_path / 'dé "x".onnx'
    location = f"{path.name}_data"
    onnx.save(onnx.load(DIGITS), path, save_as_external_data=True, location=location)
    (tmp_path / ".env").write_text("private")
    image = np.random.default_rng(0).random((3, 8, 8), np.float32)
    status = blocking.upload(name, path, samples={"image": image})
    assert status["report"]["verification"]["inputs"].startswith("samples")

    assert blocking.upload(name, tmp_path)["version"] == "2"
    os.utime(path, (0, 0))
    assert blocking.upload(name, tmp_path)["version"] == "2"
    with tarfile.open(
        fileobj=io.BytesIO(server.http.get(f"/v2/models/{name}/file").content)
    ) as tar:
        assert tar.getnames() == [path.name, location]
    first, second = (blocking.infer(name, image, version)["probabilities"] for version in (1, 2))
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_optimizer_state_arrives_as_arrays(blocking, name):
    trained = scale(3)
    moment = onnx.numpy_helper.from_array(np.float32([1, 2]), "Accl1___../a b/w?")
    trained.graph.initializer.append(moment)
    blocking.upload(name, trained.SerializeToString())
    state = blocking.optimizer(name)
    assert blocking.optimizer_tensor(name, state["state"][0]["name"]).tolist() == [1, 2]

    blocking.set_alias(name, "stable", 1)
    for kind, document in (
        (documents.Optimizer, state),
        (documents.Graph, blocking.graph(name)),
        (documents.Metadata, blocking.metadata(name)),
        (documents.Model, next(each for each in blocking.models() if each["name"] == name)),
    ):
        assert_has_fields(kind, document)


def assert_has_fields(kind, value):
    """The client's types promise no field that the server does not send."""
    if typing.is_typeddict(kind):
        assert kind.__required_keys__ <= value.keys()
        for key, inner in typing.get_type_hints(kind).items():
            if value.get(key) is not None:
                assert_has_fields(inner, value[key])
    elif typing.get_origin(kind) is list:
        for item in value:
            assert_has_fields(typing.get_args(kind)[0], item)
    elif typing.get_origin(kind) in (types.UnionType, typing.Union):
        assert_has_fields(typing.get_args(kind)[0], value)


def test_a_large_file_is_streamed(client, name, tmp_path):
    with (path := tmp_path / "large").open("wb") as file:
        file.truncate(32 << 20)
    tracemalloc.start()
    size = client.upload(name, path, wait=False)["size"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    client.delete(name)
    assert size == 32 << 20
    assert peak < 8 << 20


@pytest.mark.parametrize("new_size", [1, 9 << 20])
def test_a_file_that_changes_makes_no_version(client, name, tmp_path, new_size):
    (path := tmp_path / "changing").write_bytes(bytes(3 << 20))
    with pytest.raises(errors.InvalidRequest, match="changed while"):
        client.upload(name, path, progress=lambda _: os.truncate(path, new_size))
    with pytest.raises(errors.NotFound):
        client.status(name)


def test_callers_that_share_a_client_get_their_own_answers(blocking, server):
    blocking.upload("client-double", DOUBLE)
    inputs = [{"x": np.float32([n])} for n in range(200)]
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda each: blocking.infer("client-double", each), inputs))

    async def together():
        async with AsyncClient(server.url) as own:
            # A reply that nobody waits for must not reach the next caller.
            await own.infer("client-double", inputs[1])
            abandoned = asyncio.create_task(own.infer("client-double", inputs[1]))
            await asyncio.sleep(0)
            abandoned.cancel()
            return await asyncio.gather(*(own.infer("client-double", each) for each in inputs))

    for answers in (threaded, asyncio.run(together())):
        assert [each["y"][0] for each in answers] == list(range(0, 400, 2))


def test_it_works_under_a_prefix(server, name):
    def relay(request):
        assert request.path.startswith("/team/kiln/v2/")
        path = request.path.removeprefix("/team/kiln")
        reply = server.http.request(
            request.method, path, headers=request.headers, content=request.body
        )
        return reply.status_code, dict(reply.headers), reply.content

    with Stand(relay) as proxy, Client(f"{proxy.url}/team/kiln/") as own:
        own.upload(name, DOUBLE)
        assert own.infer(name, [2])["y"].tolist() == [4]


def test_importing_it_loads_no_server():
    code = "import sys, tensorkiln.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "httpx" in loaded.split()
    assert not {"fastapi", "uvicorn", "sqlalchemy", "onnx", "onnxruntime"} & set(loaded.split())
