"""The form that an error takes over gRPC."""

from enum import IntEnum
from urllib.parse import quote

from tensorkiln.errors import InvalidRequest, KilnError


class Status(IntEnum):
    OK = 0
    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class Unimplemented(InvalidRequest):
    status = 501


_STATUSES = {
    400: Status.INVALID_ARGUMENT,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
    404: Status.NOT_FOUND,
    408: Status.DEADLINE_EXCEEDED,
    409: Status.FAILED_PRECONDITION,
    413: Status.RESOURCE_EXHAUSTED,
    422: Status.INVALID_ARGUMENT,
    501: Status.UNIMPLEMENTED,
    503: Status.UNAVAILABLE,
    504: Status.DEADLINE_EXCEEDED,
    507: Status.RESOURCE_EXHAUSTED,
}
# Clients refuse trailers of over 8 KiB, and escaping can triple a message.
_MESSAGE_BYTES = 2000
_UNESCAPED = "".join(map(chr, range(32, 127))).replace("%", "")


def status_of(error: KilnError) -> Status:
    return _STATUSES.get(error.status, Status.INTERNAL)


def error_fields(error: KilnError) -> list[tuple[str, str]]:
    """The trailers that go with the status."""
    text = str(error).encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
    fields = [("grpc-message", quote(text, _UNESCAPED)), ("tensorkiln-code", error.code)]
    if status_of(error) is Status.UNAVAILABLE:
        fields.append(("grpc-retry-pushback-ms", "1000"))
    return fields
