"""How long a bystander waits while others load the server."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from benchmarks.oip import Request

_PAUSE_SECONDS = 0.05


@contextmanager
def probing(url: str, request: Request | None = None) -> Iterator[list[float]]:
    """The milliseconds of one request after another, for as long as the block lasts."""
    times: list[float] = []
    failures: list[Exception] = []
    done = threading.Event()
    method, body = ("POST", request.body) if request else ("GET", None)

    def probe() -> None:
        with httpx.Client(timeout=60, trust_env=False) as client:
            try:
                while not (times and done.wait(_PAUSE_SECONDS)):
                    start = time.perf_counter()
                    client.request(method, url, content=body).raise_for_status()
                    times.append(1000 * (time.perf_counter() - start))
            except httpx.HTTPError as error:
                failures.append(error)

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield times
    finally:
        done.set()
        thread.join()
    if failures:
        raise failures[0]
