from contextlib import ExitStack, closing
from pathlib import Path

import hypothesis
import pytest

from tests.backends import Backends, Storage, missing
from tests.server import Server
from tests.stores import Site

pytest.register_assert_rewrite("tests.networks")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings and gRPC, for every test that does not disturb it."""
    shared = Server(tmp_path_factory.mktemp("server"), "--grpc-port", "0")
    yield shared
    shared.stop()
    assert "Traceback" not in shared.log, shared.log


@pytest.fixture
def start(tmp_path):
    """Starts servers of the test's own, all on one data folder."""
    with ExitStack() as stack:

        def start_server(*flags, **options):
            own = Server(tmp_path, *flags, **options)
            stack.callback(own.stop)
            return own

        yield start_server


@pytest.fixture(scope="session", autouse=True)
def storage(request):
    """Launched before any test, so that none waits for its first 15 s to pass."""
    wanted = {name for item in request.session.items for name in item.fixturenames}
    if missing() or wanted.isdisjoint({"backends", "site"}):
        yield None
        return
    with closing(Storage()) as early:
        early.launch()
        yield early


@pytest.fixture(scope="session")
def backends(storage):
    if absent := missing():
        pytest.skip(f"PostgreSQL and S3 are NOT tested: {', '.join(absent)} not found on PATH")
    with Backends(storage) as running:
        yield running


@pytest.fixture(params=["embedded", "shared"])
def site(request, tmp_path, monkeypatch):
    bucket = None
    if request.param == "shared":
        backends = request.getfixturevalue("backends")
        for name, value in (env := backends.new_store()).items():
            monkeypatch.setenv(name, value)
        bucket = backends.s3.client(env["TENSORKILN_BLOB_URL"])
    with ExitStack() as stack:
        yield Site(tmp_path, bucket, stack)


@pytest.fixture
def store(site):
    return site.open()


@pytest.fixture(scope="session")
def minilm():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
