"""Judges the head of a request: whether the fast lane may take it, and what it asks for."""

import re

import httptools
import msgspec

from tensorkiln.api.compression import reply_coding
from tensorkiln.api.context import Services
from tensorkiln.api.http.prefix import without
from tensorkiln.errors import KilnError
from tensorkiln.protocols.binary_tensors import HEADER_LENGTH
from tensorkiln.protocols.codec import HttpCodec
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.tfserving.predict import PredictCodec
from tensorkiln.serving.converter import AT_ONCE_TEXT, ON_LOOP_BYTES
from tensorkiln.serving.routes import Route, route_of

# Each is a route of FastAPI's too. The groups are the model's name, and any version or alias.
_ROUTES: dict[re.Pattern[bytes], type[HttpCodec]] = {
    re.compile(rb"/v2/models/([\w.-]+)(?:/versions/([\w.-]+))?/infer"): OipCodec,
    re.compile(rb"/v1/models/([\w.-]+)(?:/(?:versions|labels)/([\w.-]+))?:predict"): PredictCodec,
}
_HEADER_LENGTH = HEADER_LENGTH.encode()
_NOT_PLAIN = {b"expect", b"transfer-encoding", b"content-encoding", b"upgrade"}
# A proxy gives these new values in every request, and the values have no bearing on the verdict.
_TAG = re.compile(rb"\r\n(?i:(x-request-id|traceparent)): ([!-~]{2,})(?=\r\n|\Z)")
# An offer of another protocol is passed over.
_UPGRADE = re.compile(rb"\r\nupgrade:[\t -~]*(?=\r\n|\Z)", re.IGNORECASE)
_LONGEST_HEAD = 8192
_REMEMBERED_HEADS = 1024


class Head(msgspec.Struct, frozen=True):
    route: Route
    codec: type[HttpCodec]
    length: int
    json_length: int | None
    url: bytes
    fields: list[tuple[bytes, bytes]]
    observed: bool
    coding: str | None
    small: bool
    """The express may take it. That has no times of its own to give to a log or a trace."""
    bare: bool
    """It is small, and its reply needs nothing but to be written."""


KNOWN: dict[bytes, Head] = {}
"""Clients send the same few heads again and again, and the same bytes earn the same verdict."""


def judge(text: bytes, services: Services) -> Head | None:
    """`text` is all that comes before the empty line."""
    if not text.startswith(b"POST ") or len(text) > _LONGEST_HEAD:
        return None
    pieces = _TAG.split(text)
    if len(pieces) == 1:
        return _remember(text, services)
    tags = list(zip(pieces[1::3], pieces[2::3], strict=True))
    pieces[1::3] = [b"\r\n%s: " % name for name, _ in tags]
    pieces[2::3] = [b"-"] * len(tags)
    text = b"".join(pieces)
    head = KNOWN.get(text) or _remember(text, services)
    # Of two fields with one name, a visit reads the later.
    return head and msgspec.structs.replace(head, fields=head.fields + tags)


def _remember(text: bytes, services: Services) -> Head | None:
    try:
        head = _judge(_Parsed(_UPGRADE.sub(b"", text)), services)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade, KilnError):
        return None
    if head:
        if len(KNOWN) == _REMEMBERED_HEADS:
            KNOWN.clear()
        KNOWN[text] = head
    return head


class _Parsed:
    """What the parser of the general lane makes of a head."""

    def __init__(self, text: bytes) -> None:
        self.url = b""
        self.fields: list[tuple[bytes, bytes]] = []
        self.keeps_alive = False
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(text + b"\r\n\r\n")
        finally:
            del self._parser

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.keeps_alive = parser.get_http_version() == "1.1" and parser.should_keep_alive()


def _judge(parsed: _Parsed, services: Services) -> Head | None:
    url = without(services.settings.root_path, parsed.url.decode("latin-1")).encode("latin-1")
    matches = ((pattern.fullmatch(url), codec) for pattern, codec in _ROUTES.items())
    path, codec = next((match for match in matches if match[0]), (None, None))
    headers = dict(parsed.fields)
    plain = len(headers) == len(parsed.fields) and _NOT_PLAIN.isdisjoint(headers)
    length, json_length = headers.get(b"content-length", b""), headers.get(_HEADER_LENGTH)
    counted = _is_count(length) and (json_length is None or _is_count(json_length))
    if not (path and codec and plain and counted and parsed.keeps_alive):
        return None
    # Beside a larger body, the cost of the general lane is nothing.
    if int(length) > min(services.settings.max_request, ON_LOOP_BYTES):
        return None
    services.gate.admit(parsed.fields, "api")
    observed = services.observer.wants(parsed.fields)
    coding = reply_coding(headers.get(b"accept-encoding", b"").decode("latin-1"))
    small = int(length) <= AT_ONCE_TEXT and not services.observer.wants([])
    return Head(
        route_of(path[1].decode(), path[2].decode() if path[2] else None),
        codec,
        int(length),
        None if json_length is None else int(json_length),
        parsed.url,
        parsed.fields,
        observed,
        coding,
        small,
        bare=small and not (observed or coding),
    )


def _is_count(text: bytes) -> bool:
    return text.isdigit() and len(text) < 19
