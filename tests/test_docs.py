"""The manual: its examples run as pasted, its make targets start, and its links lead somewhere."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server import Server

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")]
# What installs, or needs the internet.
SKIPPED = ("make ", "https://")
# A refusal is to fail its block.
SHELL = 'curl() { command curl --silent --fail-with-body "$@"; }\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    own = Server(tmp_path_factory.mktemp("server"), "--models", ROOT / "models")
    yield own
    own.stop()


@pytest.mark.parametrize("page", ["README.md", "models/README.md", "docs/client.md"])
def test_the_examples_run(server, page, tmp_path):
    (tmp_path / "models").symlink_to(ROOT / "models")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "TENSORKILN_URL": server.url}
    text = (ROOT / page).read_text().replace("localhost:8000", f"127.0.0.1:{server.port}")
    blocks = re.findall(r"```(sh|python)\n(.*?)```", text, re.S)
    runnable = [(kind, code) for kind, code in blocks if not any(w in code for w in SKIPPED)]
    assert runnable
    for kind, code in runnable:
        command = ["sh", "-ec", SHELL + code] if kind == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, code + done.stdout + done.stderr


def test_the_checks_that_only_make_runs_can_be_imported():
    makefile = (ROOT / "Makefile").read_text()
    modules = re.findall(r"-m (tests\.\w+)", makefile)
    modules += [path.replace("/", ".") for path in re.findall(r"(tests/\S+)\.py", makefile)]
    assert "tests.check_clients" in modules
    for module in modules:
        importlib.import_module(module)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert PAGES
    assert broken == []
