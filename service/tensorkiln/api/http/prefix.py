"""Serves under `--root-path`, whether a proxy leaves that prefix on a request or takes it off.

Routes never see the prefix. The console needs nothing from here, since its URLs are relative.
"""

from urllib.parse import urlsplit

from starlette.types import ASGIApp, Message, Receive, Scope, Send


def without(prefix: str, path: str) -> str:
    rest = path.removeprefix(prefix)
    return rest if rest[:1] in ("", "/") else path


class Prefixed:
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
            scope["path"] = without(self._prefix, scope["path"])
        await self._app(scope, receive, send_located)

    def _located(self, url: bytes) -> bytes:
        # Only the client knows the scheme and the host by which it reached the proxy.
        return self._prefix.encode() + urlsplit(url)._replace(scheme=b"", netloc=b"").geturl()
