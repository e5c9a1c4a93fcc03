"""Schemathesis calls every route of the spec with what it allows, and with what it does not."""

import subprocess
import sys

from tests.fuzz import SCALE, SEED, assert_tells_no_path
from tests.networks import scale

# These come last, so that the other routes find the model.
REMOVING = "^DELETE|/unload$"
# Most calls name what exists, or nearly all would end at a 404. A 503 is for a model not yet ready.
CONFIG = """
[checks.not_a_server_error]
expected-statuses = ["2xx", "3xx", "4xx", "503"]
[dictionaries.names]
values = ["model"]
[dictionaries.versions]
values = ["1", "2", "default"]
[parameters]
"path.name" = { dictionary = "names", probability = 0.7 }
"path.version" = { dictionary = "versions", probability = 0.7 }
"""


def test_no_call_fails_the_server_or_tells_a_path(start, tmp_path):
    server = start()
    server.serve(scale(2), "model")
    api = server.api_process()
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--mode=all", f"--seed={SEED}", "--no-shrink"]
    command += [f"--max-examples={2 * SCALE}", "--generation-database=none", "--report=har"]
    command += ["--phases=fuzzing" + ",coverage" * (SCALE > 1), "--request-timeout=30"]
    for choice in (f"--exclude-name-regex={REMOVING}", f"--include-name-regex={REMOVING}"):
        run = subprocess.run([*command, choice], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
    reports = list(tmp_path.glob("schemathesis-report/*"))
    assert reports
    for report in reports:
        assert_tells_no_path(report.read_text())
    assert server.api_process() == api
    assert "Traceback" not in server.log, server.log
