"""The one form that an error takes on the wire."""

import asyncio
import json
import logging

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tensorkiln.api.observer import note
from tensorkiln.errors import InvalidRequest, KilnError, NotFound

log = logging.getLogger(__name__)

HANDLED = (KilnError, RequestValidationError, ClientDisconnect, HTTPException, Exception)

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


def error_response(error: Exception) -> Response:
    error = presentable(error)
    # A message may quote a client's text, which need not be valid Unicode.
    body = json.dumps(error.document())
    return Response(body, error.status, _HEADERS.get(error.status), "application/json")


async def handle(request: Request, error: Exception) -> Response:
    """FastAPI's handler for each of `HANDLED`."""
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
    response = error_response(error)
    if delay := request.state.refusals.delay(error):
        await asyncio.sleep(delay)
    return response


def _explain(fault: dict[str, str]) -> str:
    if fault["type"] == "extra_forbidden":
        return "this server has no such option"
    return fault["msg"].removeprefix("Value error, ")
