"""`make install-check`: each way to install gives a whole server, far from the checkout."""

import sys

import numpy as np
import pytest

from tests.deployment.programs import ROOT, run
from tests.networks import scale

STATIC = ROOT / "service/tensorkiln/api/console/static"


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def last_commit(_):
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD')}"


@pytest.mark.parametrize("source", [wheel, last_commit])
def test_an_install_serves_an_upload(source, tmp_path, start, monkeypatch):
    programs = tmp_path / "venv/bin"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", programs.parent)
    run(programs / "pip", "install", "--quiet", source(tmp_path))
    assert run(programs / "tensorkiln", "--version", cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(programs / "python"))
    server = start()
    served = server.serve(scale(2))
    assert served.infer({"x": np.float32([21])})["y"] == [42]
    assert "<svg" in server.http.get(f"{served.path}/graph", params={"format": "svg"}).text
    for file in run("git", "ls-files", cwd=STATIC).splitlines():
        assert server.http.get(f"/console/{file}").status_code == 200, file
