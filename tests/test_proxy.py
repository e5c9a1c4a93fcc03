"""`--root-path`, behind a real nginx that is set up as docs/deployment.md says."""

import hashlib
import re
import shutil
import subprocess
import sys

import httpx
import numpy as np
import psutil
import pytest

from tests.deployment.programs import ROOT, free_port
from tests.networks import floats, model, scale
from tests.server import Served, Server, wait_for

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
PREFIX = "/ml"
ADMIN, API = ({"Authorization": f"Bearer {key}"} for key in ("admin-key", "api-key"))

CONFIGURATION = """
daemon off; master_process off; pid pid; events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    %s
}
"""


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    keys = ("--admin-key", "admin-key", "--api-key", "api-key")
    server = Server(tmp_path_factory.mktemp("origin"), "--root-path", f"{PREFIX}/", *keys)
    server.http.headers.update(ADMIN)
    server.serve(scale(2), "double")
    yield server
    server.stop()


@pytest.fixture(scope="module", params=["keeps the prefix", "strips the prefix"])
def proxy(request, origin, tmp_path_factory):
    if not NGINX:
        pytest.skip("nginx is not installed")
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    documented = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)[
        1
    ]
    site = re.sub(r"listen .*|ssl_.*", "", documented).replace(":8000", f":{origin.port}")
    site = site.replace("server {", f"server {{ listen 127.0.0.1:{port};")
    if "strips" in request.param:
        site = site.replace("http://tensorkiln;", "http://tensorkiln/;")
    (folder / "nginx.conf").write_text(CONFIGURATION % site)
    with (
        psutil.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx,
        httpx.Client(base_url=f"http://127.0.0.1:{port}{PREFIX}", trust_env=False) as http,
    ):
        try:
            wait_for(nginx.net_connections)
            http.timeout = 300
            yield http
        finally:
            nginx.terminate()


def test_keys_are_asked_for(proxy):
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [21]}]}
    reply = proxy.post("/v2/models/double/infer", json=body, headers=API)
    assert reply.json()["outputs"][0]["data"] == [42]
    assert proxy.post("/v2/models/double/infer", json=body).status_code == 401
    assert proxy.delete("/v2/models/double", headers=API).status_code == 403


def test_a_large_upload_streams_through_and_its_location_can_be_followed(proxy):
    table = floats(1 << 15, 256)
    content = model("(int64[N] row) => (float[N, 256] y) { y = Gather(table, row) }", table=table)
    content = content.SerializeToString()
    chunks = (content[start : start + (1 << 20)] for start in range(0, len(content), 1 << 20))
    reply = proxy.post("/v2/models/table?wait=true", content=chunks, headers=ADMIN)
    assert reply.headers["location"] == f"{PREFIX}/v2/models/table/versions/1/status"
    status = proxy.get(reply.url.join(reply.headers["location"]), headers=API).json()
    assert (status["state"], status["sha256"]) == ("ready", hashlib.sha256(content).hexdigest())
    with httpx.Client(base_url=proxy.base_url, headers=API, trust_env=False) as http:
        rows = np.arange(0, len(table), 7)
        np.testing.assert_array_equal(Served(http, status).infer({"row": rows})["y"], table[rows])


@pytest.mark.parametrize("page", ["/", "/docs", "/docs/"])
def test_pages_find_their_files(proxy, page):
    reply = proxy.get(page, follow_redirects=True).raise_for_status()
    links = re.findall(r'(?:href|src)="(.*?)"', reply.text)
    assert {proxy.get(reply.url.join(link)).status_code for link in links} == {200}


def test_the_schema_names_the_prefix(proxy):
    assert proxy.get("/openapi.json").json()["servers"] == [{"url": PREFIX}]


@pytest.mark.parametrize("prefix", [PREFIX, ""])
@pytest.mark.parametrize("lane", [{}, {"Connection": "close"}], ids=["fast", "general"])
def test_both_lanes_answer_with_the_prefix_and_without(origin, prefix, lane):
    url = f"{prefix}/v1/models/double:predict"
    assert origin.http.post(url, json={"inputs": [21]}, headers=lane).json() == {"outputs": [42]}


def test_the_prefix_is_whole_segments(origin):
    assert origin.http.get(PREFIX).headers["location"] == f"{PREFIX}/"
    assert origin.http.get(f"{PREFIX}v2/health/live").status_code == 404


@pytest.mark.parametrize("path", ["https://example.com/ml", "/a b", "/ml/../x", "/v2", "/docs/ml"])
def test_a_prefix_that_cannot_work_is_refused(path):
    command = [sys.executable, "-m", "tensorkiln", "serve", "--root-path", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "--root-path: " in done.stderr and "must" in done.stderr
