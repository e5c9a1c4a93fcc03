"""The two ways to wait, which are all that sets the blocking client apart from the async one.

The client is written once, as coroutines. Over `Blocking` they never suspend, so `finish` runs
them with no event loop.
"""

import asyncio
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

_READ_BYTES = 1 << 16


class Blocking:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout

    def prepare(self, link: socket.socket) -> None:
        link.settimeout(self.timeout)

    async def send(self, link: socket.socket, data: bytes) -> None:
        link.sendall(data)

    async def receive(self, link: socket.socket) -> bytes:
        return link.recv(_READ_BYTES)

    async def call(self, slow: Callable[..., T], *arguments: object) -> T:
        return slow(*arguments)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class OnLoop:
    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout

    def prepare(self, link: socket.socket) -> None:
        link.setblocking(False)

    async def send(self, link: socket.socket, data: bytes) -> None:
        async with asyncio.timeout(self.timeout):
            await asyncio.get_running_loop().sock_sendall(link, data)

    async def receive(self, link: socket.socket) -> bytes:
        async with asyncio.timeout(self.timeout):
            return await asyncio.get_running_loop().sock_recv(link, _READ_BYTES)

    async def call(self, slow: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(slow, *arguments)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


Waiting: TypeAlias = Blocking | OnLoop


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
        return value
    raise AssertionError("a blocking call has awaited the event loop")
