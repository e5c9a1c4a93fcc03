"""What wraps every request that goes to FastAPI."""

from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorkiln.api.observer import LONGEST_PATH, REQUEST_ID, Observer
from tensorkiln.logs import request_fields


def without_prefix(prefix: str, path: str) -> str:
    rest = path.removeprefix(prefix)
    return rest if rest[:1] in ("", "/") else path


class Prefixed:
    """Serves under `--root-path`, whether a proxy leaves that prefix on a request or takes it off.

    Routes never see the prefix. The console needs nothing from here, since its URLs are relative.
    """

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_located(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [
                    (name, self._located(value) if name == b"location" else value)
                    for name, value in message["headers"]
                ]
            await send(message)

        if scope["type"] == "http":
            scope["path"] = without_prefix(self._prefix, scope["path"])
        await self._app(scope, receive, send_located)

    def _located(self, url: bytes) -> bytes:
        # Only the client knows the scheme and the host by which it reached the proxy.
        return self._prefix.encode() + urlsplit(url)._replace(scheme=b"", netloc=b"").geturl()


class Observed:
    """Gives every request its id, its line in the log and its span."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        observer: Observer = scope["state"]["services"].observer
        path = scope["raw_path"].decode("latin-1")
        observation, status = observer.begin(path, scope["headers"], scope["method"]), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                request_id = REQUEST_ID.encode(), observation.id.encode()
                message["headers"] = [*message["headers"], request_id]
            await send(message)

        # Never reset: the task is this request's own, and uvicorn logs in it after we return.
        request_fields.set(observation.fields)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if model := scope.get("path_params", {}).get("name"):
                observation.fields.setdefault("model", model[:LONGEST_PATH])
            observation.end(status, getattr(scope.get("route"), "path_format", None))
