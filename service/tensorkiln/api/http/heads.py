"""Reads the head of a request for the fast lane: whether to take it, and what it asks for."""

import re

import httptools
import msgspec
from starlette.datastructures import Headers

from tensorkiln.api.compression import reply_coding
from tensorkiln.api.http.bodies import json_length_of
from tensorkiln.api.http.middleware import without_prefix
from tensorkiln.api.http.names import MODEL_PATHS, TF_SERVING_PATHS
from tensorkiln.api.services import Services
from tensorkiln.errors import KilnError
from tensorkiln.protocols.codec import HttpCodec
from tensorkiln.protocols.oip.http import OipCodec
from tensorkiln.protocols.tfserving.predict import PredictCodec
from tensorkiln.serving.converter import AT_ONCE_TEXT, ON_LOOP_BYTES
from tensorkiln.serving.routes import Route, route_of

# Each is a route of FastAPI's too.
_CODECS: dict[str, type[HttpCodec]] = {
    **{f"{path}/infer": OipCodec for path in MODEL_PATHS},
    **{f"{path}:predict": PredictCodec for path in TF_SERVING_PATHS},
}
_PATTERNS = {path: re.compile(re.sub(r"{\w+}", r"([\\w.-]+)", path), re.ASCII) for path in _CODECS}
_NOT_PLAIN = {b"expect", b"transfer-encoding", b"content-encoding", b"upgrade"}
# A proxy gives these new values in every request, and the values have no bearing on the verdict.
_TRACING_FIELD = re.compile(rb"\r\n(?i:(x-request-id|traceparent)): ([!-~]{2,})(?=\r\n|\Z)")
# An offer of another protocol is passed over.
_UPGRADE = re.compile(rb"\r\nupgrade:[\t -~]*(?=\r\n|\Z)", re.IGNORECASE)
_LONGEST_HEAD = 8192
_REMEMBERED_HEADS = 1024


class Head(msgspec.Struct, frozen=True):
    """That of a request which the fast lane may take."""

    route: Route
    codec: type[HttpCodec]
    length: int
    json_length: int | None
    url: str
    template: str
    """The path of FastAPI's that the URL matches."""
    fields: list[tuple[bytes, bytes]]
    observed: bool
    reply_coding: str | None
    express: bool
    """It is small, and no log or trace wants its own times, which the express does not have."""
    bare: bool
    """It may go by the express, and its reply needs nothing but to be written."""


class HeadReader:
    """One process's. Clients send the same few heads again and again, so it remembers them."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self.known: dict[bytes, Head] = {}

    def read(self, text: bytes) -> Head | None:
        """`text` is all that comes before the empty line. None leaves it to the general lane."""
        if not text.startswith(b"POST ") or len(text) > _LONGEST_HEAD:
            return None
        pieces = _TRACING_FIELD.split(text)
        tracing = list(zip(pieces[1::3], pieces[2::3], strict=True))
        pieces[1::3] = [b"\r\n%s: " % name for name, _ in tracing]
        pieces[2::3] = [b"-"] * len(tracing)
        blanked = b"".join(pieces)
        head = self.known.get(blanked) or self._learn(blanked)
        # Of two fields with one name, an observation reads the later.
        return head and msgspec.structs.replace(head, fields=head.fields + tracing)

    def _learn(self, text: bytes) -> Head | None:
        try:
            head = self._judge(_Parsed(_UPGRADE.sub(b"", text)))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, KilnError):
            return None
        if head:
            if len(self.known) == _REMEMBERED_HEADS:
                self.known.clear()
            self.known[text] = head
        return head

    def _judge(self, parsed: "_Parsed") -> Head | None:
        settings, observer = self._services.settings, self._services.observer
        url = parsed.url.decode("latin-1")
        found = _match(without_prefix(settings.root_path, url))
        if not (found and parsed.is_plain()):
            return None
        headers = Headers(raw=parsed.fields)
        length = int(headers["content-length"])
        # Beside a larger body, the cost of the general lane is nothing.
        if length > min(settings.max_request, ON_LOOP_BYTES):
            return None
        self._services.gate.admit(parsed.fields, "api")
        template, route = found
        observed = observer.wants(parsed.fields)
        coding = reply_coding(headers.get("accept-encoding", ""))
        express = length <= AT_ONCE_TEXT and not observer.wants_all
        return Head(
            route,
            _CODECS[template],
            length,
            json_length_of(headers),
            url,
            template,
            parsed.fields,
            observed,
            coding,
            express,
            bare=express and not (observed or coding),
        )


def _match(path: str) -> tuple[str, Route] | None:
    for template, pattern in _PATTERNS.items():
        if found := pattern.fullmatch(path):
            return template, route_of(found[1], found[2] if pattern.groups > 1 else None)
    return None


class _Parsed:
    """What the parser of the general lane makes of a head."""

    def __init__(self, text: bytes) -> None:
        self.url = b""
        self.fields: list[tuple[bytes, bytes]] = []
        self._keeps_alive = False
        self._parser = httptools.HttpRequestParser(self)
        try:
            self._parser.feed_data(text + b"\r\n\r\n")
        finally:
            del self._parser

    def is_plain(self) -> bool:
        """So many bytes follow, as they are, and then the next request."""
        named = dict(self.fields)
        length = named.get(b"content-length", b"")
        return (
            self._keeps_alive
            and len(named) == len(self.fields)
            and _NOT_PLAIN.isdisjoint(named)
            and length.isdigit()
            and len(length) < 19
        )

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        self._keeps_alive = parser.get_http_version() == "1.1" and parser.should_keep_alive()
