"""Runs the programs that an operator would."""

import socket
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=ROOT, stdout=subprocess.PIPE, **options):
    """Return what it printed. Its complaints go to the test's own output."""
    done = subprocess.run(command, cwd=cwd, stdout=stdout, text=True, **options)
    printed = (done.stdout or "").strip()
    assert done.returncode == 0, f"{command} failed: {printed[-3000:]}"
    return printed


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
