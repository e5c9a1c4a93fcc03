"""How a request is made and retried, with no I/O: that is left to whoever drives the steps."""

import os
import random
import re
from collections.abc import Generator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

import httpx

from tensorkiln import __version__
from tensorkiln.client.bodies import Body
from tensorkiln.client.failures import error_of, refusal, unreachable
from tensorkiln.errors import InvalidRequest

T = TypeVar("T")
Steps: TypeAlias = Generator[httpx.Request | float, Any, T]
"""Yields a request to get its response or transport error, or a number of seconds to sleep."""

DEFAULT_URL = "http://127.0.0.1:8000"

_REPEATABLE = ("GET", "PUT")
# The server says with these that it has not started on the request.
_TURNED_AWAY = ("not_ready", "overloaded")
_GATEWAY = ("http_502", "http_503", "http_504")
_CONNECT_SECONDS = 10
_LONGEST_PAUSE = 10


class Session:
    def __init__(
        self,
        url: str | None,
        key: str | None,
        timeout: float | None,
        retries: int,
        headers: Mapping[str, str] | None,
    ) -> None:
        self.url = _base_url(url or os.environ.get("TENSORKILN_URL") or DEFAULT_URL)
        self._retries = retries
        own = {"host": self.url.netloc.decode(), "user-agent": f"tensorkiln/{__version__}"}
        if key := (_key_from_environment() if key is None else key).strip():
            if not re.fullmatch(r"[!-~]+", key):
                raise InvalidRequest("a key is printable ASCII with no spaces")
            own["authorization"] = f"Bearer {key}"
        self._headers = own | {name.lower(): value for name, value in (headers or {}).items()}
        for name, value in self._headers.items():
            if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not re.fullmatch(r"[ -~]*", value):
                raise InvalidRequest(f"the header {name!r} must be one line of printable ASCII")
        connect = min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=connect).as_dict()}
        # Parsing a URL takes longer than a small model does.
        self._locate = lru_cache(256)(lambda path: httpx.URL(f"{self.url}{path}"))

    def ask(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Body | None = None,
    ) -> Steps[httpx.Response]:
        """A failure is retried only if the request was not acted on, or may be acted on twice."""
        url = self._locate(path)
        if given := {name: value for name, value in (query or {}).items() if value is not None}:
            url = url.copy_with(params=given)
        body = body or Body([])
        headers = self._headers | body.headers
        request = httpx.Request(
            method, url, headers=headers, stream=body, extensions=self._extensions
        )
        attempt = 0
        while True:
            pause = 0.1 * 2**attempt
            try:
                response: httpx.Response = yield request
            except httpx.RequestError as cause:
                unsent = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
                cut = method in _REPEATABLE and not isinstance(cause, httpx.TimeoutException)
                if attempt >= self._retries or not (unsent or cut):
                    raise unreachable(cause, self.url) from cause
            else:
                if response.is_success:
                    return response
                error = refusal(response)
                relayed = method in _REPEATABLE and error.code in _GATEWAY
                if attempt >= self._retries or not (error.code in _TURNED_AWAY or relayed):
                    raise error
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = max(pause, int(asked))
            attempt += 1
            # At random, so that clients that were refused together do not come back together.
            yield min(pause, _LONGEST_PAUSE) * random.uniform(1, 1.5)

    def document(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Body | None = None,
    ) -> Steps[Any]:
        response = yield from self.ask(method, path, query, body)
        try:
            return response.json()
        except ValueError:
            text = f"{response.url} did not answer with JSON; is that a tensorkiln server?"
            raise error_of({"error": text, "code": "invalid_reply"}, response.status_code) from None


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
