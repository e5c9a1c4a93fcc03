"""Load that comes at a set rate however slowly it is answered, which wrk cannot make."""

import asyncio
import re
import resource
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import uvloop

from benchmarks.oip import Request

_PAUSE_SECONDS = 0.01


def offer(request: Request, rate: float, warm_seconds: float, seconds: float) -> dict[int, float]:
    """Replies a second by status, counted after the warm-up. What is unanswered then is dropped."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    statuses = uvloop.run(_offer(request, rate, warm_seconds, seconds))
    return {status: count / seconds for status, count in statuses.items()}


async def _offer(request: Request, rate: float, warm: float, seconds: float) -> Counter[int]:
    url = urlsplit(request.url)
    fields = request.headers | {"Host": url.netloc, "Content-Length": str(len(request.body))}
    lines = [f"POST {url.path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
    data = "\r\n".join(lines).encode() + request.body
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    writers: set[asyncio.StreamWriter] = set()
    statuses: Counter[int] = Counter()
    start = time.monotonic()

    async def ask() -> None:
        reader, writer = (
            idle.pop() if idle else await asyncio.open_connection(url.hostname, url.port)
        )
        writers.add(writer)
        writer.write(data)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        idle.append((reader, writer))
        statuses[int(head.split(b" ", 2)[1])] += time.monotonic() > start + warm

    asked: list[asyncio.Task[None]] = []
    async with asyncio.TaskGroup() as group:
        while (elapsed := time.monotonic() - start) < warm + seconds:
            asked += [group.create_task(ask()) for _ in range(int(elapsed * rate) - len(asked))]
            await asyncio.sleep(_PAUSE_SECONDS)
        for task in asked:
            task.cancel()
    for writer in writers:
        writer.close()
    return statuses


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
                while not (times and done.wait(5 * _PAUSE_SECONDS)):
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
