"""Load from h2load, which speaks gRPC, and can ask at a set rate however slowly it is answered."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

from benchmarks.machine import BenchmarkError
from benchmarks.oip import Request


@contextmanager
def running(request: Request, *options: str) -> Iterator[subprocess.Popen[str]]:
    """It is stopped when the block ends."""
    if not shutil.which("h2load"):
        raise BenchmarkError("h2load is not installed; on Debian: apt-get install nghttp2-client")
    with NamedTemporaryFile() as body:
        body.write(request.body)
        body.flush()
        headers = [f"-H{name}:{value}" for name, value in request.headers.items()]
        command = ["h2load", *options, *headers, "-d", body.name, request.url]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()
