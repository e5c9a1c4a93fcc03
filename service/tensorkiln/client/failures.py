"""Turns what went wrong into the exception that the server itself raised."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from tensorkiln.errors import KilnError


class Unreachable(KilnError):
    """No answer came, so a write may or may not have happened."""

    status, code = 0, "unreachable"


class TimedOut(Unreachable):
    code = "timed_out"


def refusal(response: httpx.Response) -> KilnError:
    status = response.status_code
    with suppress(ValueError):
        document = response.json()
        if isinstance(document, dict) and isinstance(document.get("error"), str):
            return error_of(document, status, response.headers.get("x-request-id"))
    # From a proxy, or from some other server.
    moved = response.headers.get("location")
    said = f"it points to {moved!r}" if moved else repr(response.text[:200])
    text = f"{response.url} answered {status} {response.reason_phrase}: {said}"
    return error_of({"error": text}, status)


def invalid_reply(response: httpx.Response, expected: str) -> KilnError:
    text = f"{response.url} did not answer with {expected}"
    return error_of({"error": text, "code": "invalid_reply"}, response.status_code)


def error_of(document: Mapping[str, Any], status: int, request_id: str | None = None) -> KilnError:
    code = str(document.get("code", f"http_{status}"))
    kind = next((each for each in _family(KilnError) if each.code == code), KilnError)
    error = kind(document["error"])
    # On the instance, which keeps a code that this release has no class for.
    error.code, error.status = code, status
    error.version, error.request_id = document.get("version"), request_id
    return error


def unreachable(error: httpx.RequestError, url: httpx.URL) -> Unreachable:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return Unreachable(f"cannot connect to {url}: {error or 'timed out'}; is a server there?")
    if isinstance(error, httpx.TimeoutException):
        return TimedOut(f"{url} did not answer in time")
    return Unreachable(f"the connection to {url} broke: {error or type(error).__name__}")


def _family(kind: type[KilnError]) -> Iterator[type[KilnError]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
