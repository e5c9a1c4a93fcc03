"""Keys, and the guard of a server that has none."""

import re
import stat

import numpy as np
import pytest

from tensorkiln.api.admin_key import with_admin_key
from tensorkiln.settings import Settings
from tests.networks import scale
from tests.server import encode_request
from tests.sockets import Wire, infer_bytes

ONE = {"x": np.float32([1])}
BODY, _ = encode_request(ONE, binary=False)


@pytest.fixture(scope="module")
def double(server):
    return server.serve(scale(2))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "example.com"},
        {"Host": "localhost.example.com:8000"},
        {"Host": "127.0.0.1.example.com"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"Forwarded": "for=192.0.2.1"},
        {"Via": "1.1 proxy"},
    ],
    ids=str,
)
def test_a_keyless_server_refuses_pages_and_proxies(server, double, headers):
    for method, path in [
        ("POST", f"{double.path}/infer"),
        ("POST", double.path),
        ("GET", "/v2/models"),
    ]:
        response = server.http.request(method, path, content=BODY, headers=headers)
        assert (response.status_code, response.json()["code"]) == (403, "forbidden")
    assert server.http.get("/v2/health/live", headers=headers).is_success


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1", "[::1]:8000"])
def test_a_keyless_server_serves_its_own_origin(server, double, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert server.http.post(f"{double.path}/infer", content=BODY, headers=headers).is_success


def test_each_key_allows_its_routes(start):
    server = start("--api-key", "reader", env={"TENSORKILN_ADMIN_KEY": "owner"})
    server.http.headers["Authorization"] = "Bearer owner"
    served = server.serve(scale(2), "m")
    del server.http.headers["Authorization"]

    open_to_api = {"/v2", "/v2/models", "stats", "infer", "ready", "status", "{name}", "{version}"}
    open_to_api |= {"index", "config", "metrics", "metadata", "{label}", "{alias}"}
    for template, operations in server.http.get("/openapi.json").json()["paths"].items():
        for method in operations:

            def status(key, template=template, method=method):
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                path = re.sub(r"{\w+}", "1", template.replace("{name}", "m"))
                return server.http.request(method, path, content=BODY, headers=headers).status_code

            if "/health/" in template:
                assert status(None) == 200
                continue
            assert status(None) == status("wrong") == status("owne") == 401, template
            last = template.rpartition("/")[2]
            asks = method == "get" or last in ("infer", "index")
            if (asks and {template, last} & open_to_api) or ":" in last:
                assert status("reader") not in (401, 403), (method, template)
            else:
                assert status("reader") == 403, (method, template)

    # A connection that was let in once is not let in for good.
    with Wire(server) as wire:
        wire.send(infer_bytes(served, ONE, {"Authorization": "bearer reader"}))
        assert wire.outputs()["y"] == [2]
        wire.send(infer_bytes(served, ONE))
        assert wire.outputs()["code"] == "unauthenticated"
    assert "owner" not in server.log


def test_a_server_on_another_address_makes_a_key_and_shows_it_once(tmp_path, capsys):
    settings = Settings(data_dir=tmp_path)
    assert with_admin_key(settings, "127.0.0.1").admin_key is None
    key = with_admin_key(settings, "0.0.0.0").admin_key
    assert len(key) >= 32 and key in capsys.readouterr().out
    assert stat.S_IMODE((tmp_path / "admin.key").stat().st_mode) == 0o600
    assert with_admin_key(settings, "::").admin_key == key
    assert key not in capsys.readouterr().out


def test_an_api_key_alone_does_not_leave_the_admin_routes_open(start):
    server = start("--api-key", "reader")
    assert server.upload(scale(2)).status_code == 401
    key = (server.data_dir / "admin.key").read_text().strip()
    server.http.headers["Authorization"] = f"Bearer {key}"
    assert server.upload(scale(2)).status_code == 201
