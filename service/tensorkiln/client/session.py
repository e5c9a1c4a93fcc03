"""One server: its address and key, and which failed requests are sent to it again."""

import os
import random
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import httpx

from tensorkiln import __version__
from tensorkiln.client.bodies import Body
from tensorkiln.client.failures import invalid_reply, refusal, unreachable
from tensorkiln.client.transports import HttpxTransport, transport_for
from tensorkiln.client.waiting import Waiting
from tensorkiln.errors import InvalidRequest

Query: TypeAlias = Mapping[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"

_REPEATABLE = ("GET", "PUT")
# The server says with these that it has not started on the request.
_TURNED_AWAY = ("not_ready", "overloaded")
_GATEWAY = ("http_502", "http_503", "http_504")
_CONNECT_SECONDS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10


class Session:
    def __init__(
        self,
        url: str | None,
        key: str | None,
        waiting: Waiting,
        retries: int,
        headers: Mapping[str, str] | None,
        transport: HttpxTransport | None,
    ) -> None:
        base = self._url = _base_url(url or os.environ.get("TENSORKILN_URL") or DEFAULT_URL)
        self._headers = _headers(base, _key_from_environment() if key is None else key, headers)
        self.waiting, self.transport = waiting, transport_for(base, waiting, transport)
        self._retries = retries
        connect = min(waiting.timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._extensions = {"timeout": httpx.Timeout(waiting.timeout, connect=connect).as_dict()}
        # Parsing a URL takes longer than a small model does.
        self._locate = lru_cache(256)(lambda path: httpx.URL(f"{base}{path}"))

    async def ask(
        self, method: str, path: str, query: Query | None = None, body: Body | None = None
    ) -> httpx.Response:
        url = self._locate(path)
        if query and (given := {name: value for name, value in query.items() if value is not None}):
            url = url.copy_with(params=given)
        body = body or Body([])
        headers = self._headers | body.headers
        return await self._send(
            httpx.Request(method, url, headers=headers, stream=body, extensions=self._extensions)
        )

    async def document(
        self, method: str, path: str, query: Query | None = None, body: Body | None = None
    ) -> Any:
        response = await self.ask(method, path, query, body)
        try:
            return response.json()
        except ValueError:
            raise invalid_reply(response, "JSON; is that a tensorkiln server?") from None

    async def _send(self, request: httpx.Request) -> httpx.Response:
        """A failure is retried only if the request was not acted on, or may be acted on twice."""
        repeatable, attempt = request.method in _REPEATABLE, 0
        while True:
            pause = _FIRST_PAUSE * 2**attempt
            try:
                response = await self.transport.send(request)
            except httpx.RequestError as cause:
                unsent = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
                cut = repeatable and not isinstance(cause, httpx.TimeoutException)
                if attempt >= self._retries or not (unsent or cut):
                    raise unreachable(cause, self._url) from cause
            else:
                response.request = request
                if response.is_success:
                    return response
                error = refusal(response)
                relayed = repeatable and error.code in _GATEWAY
                if attempt >= self._retries or not (error.code in _TURNED_AWAY or relayed):
                    raise error
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = max(pause, int(asked))
            attempt += 1
            # At random, so that clients that were refused together do not come back together.
            await self.waiting.sleep(min(pause, _LONGEST_PAUSE) * random.uniform(1, 1.5))


def _headers(url: httpx.URL, key: str, given: Mapping[str, str] | None) -> dict[str, str]:
    headers = {"host": url.netloc.decode(), "user-agent": f"tensorkiln/{__version__}"}
    if key := key.strip():
        if not re.fullmatch(r"[!-~]+", key):
            raise InvalidRequest("a key is printable ASCII with no spaces")
        headers["authorization"] = f"Bearer {key}"
    for name, value in (given or {}).items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
            raise InvalidRequest(f"the header {name!r} must be one line of printable ASCII")
        headers[name.lower()] = value
    return headers


def _key_from_environment() -> str:
    keys = (os.environ.get(f"TENSORKILN_{name}") for name in ("KEY", "ADMIN_KEY", "API_KEY"))
    return next(filter(None, keys), "")


def _base_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL((text if "://" in text else f"http://{text}").strip().rstrip("/"))
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo:
        raise InvalidRequest("the server's URL may not hold a password; give a key instead")
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise InvalidRequest(
            "the server's URL must read like http://HOST:PORT or https://HOST/PATH"
        )
    return url
