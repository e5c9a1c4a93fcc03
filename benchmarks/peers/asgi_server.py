"""A bare ASGI app that runs the model inline: the floor for latency on uvicorn."""

from collections.abc import Awaitable, Callable

import orjson
import uvicorn

from benchmarks.peers.common import HOST, PORT, WORKERS, Json, decode, encode, run


async def app(
    _scope: Json, receive: Callable[[], Awaitable[Json]], send: Callable[[Json], Awaitable[None]]
) -> None:
    body, more = b"", True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        body += message["body"]
        more = message["more_body"]
    reply = orjson.dumps(encode(run(decode(orjson.loads(body)))))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(reply))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": reply})


if __name__ == "__main__":
    uvicorn.run(
        "benchmarks.peers.asgi_server:app",
        host=HOST,
        port=PORT,
        workers=WORKERS,
        loop="uvloop",
        http="httptools",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
    )
