"""Header blocks, in HPACK."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

import hpack

from tensorkiln.api.rpc.http2.frames import HEADER_BYTES, Code, Violation

Headers: TypeAlias = tuple[tuple[bytes, bytes], ...]

_REMEMBERED_BLOCKS = 16
_PSEUDO_HEADERS = {b":method", b":scheme", b":path"}
_FIELD_NAME = re.compile(rb"[!-9;-@\[-~]+")
_HTTP_1_ONLY = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}

_ENCODER = hpack.Encoder()
_ENCODER.header_table_size = 0
_NO_TABLE = _ENCODER.encode([])
"""Tells the client of that size."""


def header_block(fields: Iterable[tuple[str, str]]) -> bytes:
    """It uses no dynamic table, so the same bytes can be sent on any connection at any time."""
    return b"".join([_NO_TABLE, *map(_encoded, fields)])


@lru_cache(256)
def _encoded(field: tuple[str, str]) -> bytes:
    """To encode a refusal's fields anew would cost half as much as a small inference."""
    return _ENCODER.encode([field], huffman=False)


class HeaderReader:
    """Decodes one connection's header blocks. A client tends to send the same one every time."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(HEADER_BYTES)
        self._known: dict[bytes, Headers] = {}

    def read(self, block: bytes) -> Headers:
        """Nothing, if the block is not that of a well-formed request."""
        if headers := self._known.get(block):
            return headers
        before = self._table()
        try:
            headers = tuple(self._decoder.decode(block, raw=True))
        except hpack.HPACKError as error:
            raise Violation(f"the headers are faulty: {error}", Code.COMPRESSION_ERROR) from None
        headers = headers if _is_request(headers) else ()
        # A block means the same for as long as the table stays the same, and must not be skipped
        # if it adds to the table.
        if self._table() != before or len(self._known) == _REMEMBERED_BLOCKS:
            self._known.clear()
        else:
            self._known[block] = headers
        return headers

    def _table(self) -> object:
        table = self._decoder.header_table
        return table.maxsize, table.dynamic_entries.copy()


def _is_request(headers: Headers) -> bool:
    pseudo = {name for name, value in headers if name.startswith(b":") and value}
    return pseudo - {b":authority"} == _PSEUDO_HEADERS and all(
        _FIELD_NAME.fullmatch(name)
        and name not in _HTTP_1_ONLY
        and (name != b"te" or value == b"trailers")
        for name, value in headers[len(pseudo) :]
    )
