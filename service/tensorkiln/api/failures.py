"""The one form that an error takes on the wire."""

import json
import logging

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from tensorkiln.api.observer import note
from tensorkiln.errors import InvalidRequest, KilnError, NotFound

log = logging.getLogger(__name__)

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


def presentable(error: Exception) -> KilnError:
    """The error as a client may see it."""
    if not isinstance(error, KilnError):
        log.error("a request failed unexpectedly", exc_info=error)
        error = KilnError("the server failed unexpectedly; its log has the cause")
    note(code=error.code)
    # Its frames hold the request's body and the engine, in a cycle that may lie about for long.
    error.__traceback__ = error.__context__ = None
    return error


def failure(error: Exception) -> Response:
    error = presentable(error)
    # A message may quote a client's text, which need not be valid Unicode.
    body = json.dumps(error.document())
    return Response(body, error.status, _HEADERS.get(error.status), "application/json")


def on_the_wire(response: Response) -> tuple[bytes, bytes]:
    """The head, still open for more fields, and the body."""
    fields = (b"%s: %s\r\n" % field for field in response.raw_headers)
    return b"".join((STATUS_LINE[response.status_code], *fields)), bytes(response.body)


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (
            # A fault in how parameters go together names none of them.
            ": ".join([*map(repr, fault["loc"][1:2]), _explain(fault)])
            for fault in error.errors()
        )
        error = InvalidRequest(f"query parameter {'; '.join(faults)}"[:2000])
    elif isinstance(error, ClientDisconnect):
        error = InvalidRequest("the connection closed before the request was answered")
    elif isinstance(error, HTTPException):
        asked = f"{request.method} {request.scope['path'][:200]}"
        if error.status_code == 405:
            refusal = InvalidRequest(f"{asked} uses the wrong method; see /docs")
            return JSONResponse(refusal.document(), 405, error.headers)
        error = NotFound(f"{asked} is not a route; see /docs")
    return failure(error)


def _explain(fault: dict[str, str]) -> str:
    if fault["type"] == "extra_forbidden":
        return "this server has no such option"
    return fault["msg"].removeprefix("Value error, ")


HANDLED = (KilnError, RequestValidationError, ClientDisconnect, HTTPException, Exception)
