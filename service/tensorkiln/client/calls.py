"""Everything that a client can do, written once for both the blocking and the async one."""

# The server's JSON is returned as it came, under the types of `documents`.
# mypy: warn-return-any=False

import io
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias, Unpack
from urllib.parse import quote

import numpy as np
import orjson
from numpy.typing import ArrayLike

from tensorkiln.client import tensors
from tensorkiln.client.bodies import Body
from tensorkiln.client.documents import (
    AliasChange,
    Graph,
    GraphOptions,
    Metadata,
    Model,
    Optimizer,
    Status,
    UploadOptions,
    Weights,
)
from tensorkiln.client.failures import TimedOut, error_of, invalid_reply
from tensorkiln.client.packing import PathLike, Samples, Source, pack
from tensorkiln.client.progress import UPLOADING, Progress, Watcher, watcher_for
from tensorkiln.client.session import Session
from tensorkiln.errors import CompileError, InvalidRequest, NotFound
from tensorkiln.tensors import Array, Tensors

Version: TypeAlias = int | str
"""A number or an alias."""

_FIRST_POLL, _LONGEST_POLL = 0.02, 0.5


class Calls:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def upload(
        self,
        name: str,
        model: Source,
        *,
        external_data: PathLike | Iterable[PathLike] = (),
        samples: Samples | None = None,
        checkpoint: Source | None = None,
        wait: bool = True,
        progress: bool | Watcher = False,
        **options: Unpack[UploadOptions],
    ) -> Status:
        """Make a new version from a file, a folder or bytes. A failed compile raises its error."""
        body = pack(model, external_data, samples, checkpoint)
        with watcher_for(progress) as watch:

            def on_stage(stage: str) -> None:
                watch(Progress(stage, body.size, body.size))

            body.on_sent = lambda sent: watch(Progress(UPLOADING, sent, body.size))
            status: Status = await self._session.document("POST", _path(name), options, body)
            return await self._settled(status, on_stage=on_stage) if wait else status

    async def wait(
        self, name: str, version: Version | None = None, *, timeout: float | None = None
    ) -> Status:
        """Wait until a version is ready. A failed compile raises its error."""
        return await self._settled(await self.status(name, version), timeout)

    async def _settled(
        self,
        status: Status,
        timeout: float | None = None,
        on_stage: Callable[[str], None] = lambda _: None,
    ) -> Status:
        """By polling: a proxy would cut one request that stays silent for a whole compile."""
        start, pause = time.monotonic(), _FIRST_POLL
        name, version = status["name"], status["version"]
        while status["state"] in ("queued", "compiling"):
            if timeout is not None and time.monotonic() - start >= timeout:
                raise TimedOut(f"{name} version {version} is still {status['state']}")
            on_stage(status["stage"] or status["state"])
            await self._session.waiting.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_POLL)
            status = await self.status(name, version)
        if status["error"]:
            raise error_of({**status["error"], "version": version}, CompileError.status)
        return status

    async def infer(
        self,
        name: str,
        inputs: Mapping[str, ArrayLike] | ArrayLike,
        version: Version | None = None,
        *,
        outputs: str | Sequence[str] = (),
        signature: str | None = None,
        deadline: float | None = None,
        priority: int | None = None,
    ) -> tensors.Outputs:
        """Run a model. Arrays go as they are; lists and an unnamed input cost one more request."""
        if not tensors.is_typed(inputs):
            inputs = tensors.fit(inputs, await self.metadata(name, version, signature=signature))
        microseconds = None if deadline is None else max(1, round(1e6 * deadline))
        parameters = {"signature": signature, "timeout": microseconds, "priority": priority}
        body = tensors.encode(
            inputs,
            [outputs] if isinstance(outputs, str) else outputs,
            {key: value for key, value in parameters.items() if value is not None},
        )
        response = await self._session.ask("POST", f"{_path(name, version)}/infer", body=body)
        try:
            return tensors.decode(response)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise invalid_reply(response, f"tensors: {error!r}") from None

    async def status(self, name: str, version: Version | None = None) -> Status:
        """State, engine and compile report; with no version, those of the newest."""
        return await self._session.document("GET", f"{_path(name, version)}/status")

    async def metadata(
        self, name: str, version: Version | None = None, *, signature: str | None = None
    ) -> Metadata:
        """The inputs and outputs of the version that would answer, or of one of its signatures."""
        return await self._session.document("GET", _path(name, version), {"signature": signature})

    async def example(self, name: str, version: Version | None = None) -> Tensors:
        """Inputs that the model is known to take."""
        request = await self._session.document("GET", f"{_path(name, version)}/example")
        return tensors.inputs_of(request)

    async def models(self) -> list[Model]:
        """Every model, with its versions and aliases."""
        found: list[Model] = []
        after: str | None = ""
        while after is not None:
            page = await self._session.document("GET", "/v2/models", {"after": after})
            found += page["models"]
            after = page["next"]
        return found

    async def graph(
        self, name: str, version: Version | None = None, **options: Unpack[GraphOptions]
    ) -> Graph:
        """Nodes and edges at one stage of the compile."""
        return await self._session.document("GET", f"{_path(name, version)}/graph", options)

    async def drawing(
        self,
        name: str,
        version: Version | None = None,
        *,
        format: Literal["svg", "png", "pdf", "dot"] = "svg",
        **options: Unpack[GraphOptions],
    ) -> bytes:
        """The graph as a picture."""
        query = {"format": format, **options}
        return (await self._session.ask("GET", f"{_path(name, version)}/graph", query)).content

    async def optimizer(self, name: str, version: Version | None = None) -> Optimizer:
        """The hyperparameters and state that a training optimizer left in the upload."""
        return await self._session.document("GET", f"{_path(name, version)}/optimizer")

    async def optimizer_tensor(
        self, name: str, tensor: str, version: Version | None = None
    ) -> Array:
        """One tensor of that state."""
        path = f"{_path(name, version)}/optimizer/tensors/{_segment(tensor)}"
        return np.load(io.BytesIO((await self._session.ask("GET", path)).content))

    async def aliases(self, name: str) -> dict[str, Weights]:
        """Each alias of a model, with the weights of its versions."""
        for model in await self.models():
            if model["name"] == name:
                return {alias: each["weights"] for alias, each in model["aliases"].items()}
        raise NotFound(f"there is no model {name!r}")

    async def set_alias(
        self, name: str, alias: str, target: Version | Mapping[Any, float]
    ) -> AliasChange:
        """Point an alias at one version, or share it out by weight, as in `{1: 90, 2: 10}`."""
        shares = target if isinstance(target, Mapping) else {target: 100}
        weights = {str(version): share for version, share in shares.items()}
        body = Body([orjson.dumps({"weights": weights})], {"content-type": "application/json"})
        return await self._session.document("PUT", _alias_path(name, alias), body=body)

    async def delete_alias(self, name: str, alias: str) -> None:
        await self._session.ask("DELETE", _alias_path(name, alias))

    async def delete(self, name: str, version: Version | None = None) -> list[str]:
        """Delete one version or, with none given, all. Returns their numbers."""
        return (await self._session.document("DELETE", _path(name, version)))["deleted"]

    async def close(self) -> None:
        await self._session.transport.close()


def _alias_path(name: str, alias: str) -> str:
    return f"{_path(name)}/aliases/{_segment(alias)}"


@lru_cache(256, typed=True)
def _path(name: str, version: Version | None = None) -> str:
    steps = [name] if version is None else [name, "versions", str(version)]
    # The server decodes %2F before it routes, so "a/versions/1" would name another thing.
    for step in steps:
        if "/" in step:
            raise InvalidRequest(f"{step!r} cannot name a model or a version, as it holds a '/'")
    return "/v2/models/" + "/".join(map(_segment, steps))


def _segment(text: str) -> str:
    """With its dots quoted too: httpx resolves `..`, which would widen a DELETE to the model."""
    if not text:
        raise InvalidRequest("a name, a version or an alias cannot be empty")
    return quote(text, safe="") if text.strip(".") else text.replace(".", "%2E")
