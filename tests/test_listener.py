"""The listening socket, which all API processes share."""

import os
import socket

import uvicorn

from tensorkiln.api.server import run_api
from tensorkiln.settings import Settings


def test_a_process_that_starts_never_makes_its_siblings_block_in_accept(monkeypatch, tmp_path):
    blocking = []

    def run(_, sockets):
        blocking.append(os.get_blocking(siblings.fileno()))
        for each in sockets:
            each.close()

    monkeypatch.setattr(uvicorn.Server, "run", run)
    with socket.create_server(("127.0.0.1", 0)) as siblings:
        siblings.setblocking(False)
        # As a new process receives it: Python there takes it for a socket that blocks.
        own = socket.socket(fileno=os.dup(siblings.fileno()))
        run_api(Settings(data_dir=tmp_path), own, None, None, None, None)
    assert blocking == [False]
