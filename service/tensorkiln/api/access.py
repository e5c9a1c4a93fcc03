"""Who may do what. Both HTTP lanes and gRPC ask `Gate.admit`, and nothing else checks a key."""

import hmac
import ipaddress
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, TypeAlias

from tensorkiln.errors import Forbidden, Unauthenticated

Role: TypeAlias = Literal["api", "admin"]

_PROXY_HEADERS = (b"forwarded", b"via", b"x-real-ip", b"x-forwarded-", b"cf-connecting-ip")
_SET_A_KEY = (
    "this server has no key, so it serves only programs on its own machine; set --admin-key"
)


class Gate:
    def __init__(self, api_key: str | None, admin_key: str | None) -> None:
        keys: dict[Role, str | None] = {"api": api_key, "admin": admin_key}
        self._keys = {role: key.encode() for role, key in keys.items() if key}

    def admit(self, headers: Iterable[tuple[bytes, bytes]], needed: Role) -> None:
        """Raise unless the request may go on. Header names must be in lower case."""
        if not self._keys:
            _require_local_program(dict(headers))
            return
        scheme, _, key = dict(headers).get(b"authorization", b"").partition(b" ")
        roles = [role for role, own in self._keys.items() if hmac.compare_digest(key.strip(), own)]
        if scheme.lower() != b"bearer" or not roles:
            raise Unauthenticated("send a valid key in the header 'Authorization: Bearer KEY'")
        if needed == "admin" and "admin" not in roles:
            raise Forbidden("this needs the admin key, not the API key")


def _require_local_program(headers: dict[bytes, bytes]) -> None:
    """Being on loopback does not keep out a web page in a local browser, nor a local proxy."""
    host = headers.get(b"host", b"localhost").decode("latin-1").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name):
        raise Forbidden(f"the Host {host[:100]!r} is refused: {_SET_A_KEY}")
    origin = headers.get(b"origin")
    if origin is not None and origin.decode("latin-1").lower() != f"http://{host}":
        raise Forbidden(f"a request from another Origin is refused: {_SET_A_KEY}")
    if any(header.startswith(_PROXY_HEADERS) for header in headers):
        raise Forbidden(f"a forwarded request is refused: {_SET_A_KEY}")


@lru_cache(16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
