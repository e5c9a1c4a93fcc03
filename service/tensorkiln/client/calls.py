"""Everything that a client can do, written once for both the blocking and the async one."""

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
from tensorkiln.client.failures import TimedOut, error_of
from tensorkiln.client.packing import PathLike, Samples, Source, pack
from tensorkiln.client.progress import UPLOADING, Progress, Watcher, watcher_for
from tensorkiln.client.session import Session, Steps
from tensorkiln.errors import InvalidRequest, NotFound
from tensorkiln.tensors import Array

Version: TypeAlias = int | str
"""A number or an alias."""

_FIRST_POLL, _LONGEST_POLL = 0.02, 0.5


def upload(
    session: Session,
    name: str,
    model: Source,
    *,
    external_data: PathLike | Iterable[PathLike] = (),
    samples: Samples | None = None,
    checkpoint: Source | None = None,
    wait: bool = True,
    progress: bool | Watcher = False,
    **options: Unpack[UploadOptions],
) -> Steps[Status]:
    """Make a new version from a file, a folder or bytes. A compile that fails raises its error."""
    body = pack(model, external_data, samples, checkpoint)
    with watcher_for(progress) as watch:
        body.on_sent = lambda sent: watch(Progress(UPLOADING, sent, body.size))
        accepted: Status = yield from session.document("POST", _path(name), options, body)
        if not wait:
            return accepted
        return (
            yield from _settle(
                session, accepted, None, lambda stage: watch(Progress(stage, body.size, body.size))
            )
        )


def wait(
    session: Session, name: str, version: Version | None = None, *, timeout: float | None = None
) -> Steps[Status]:
    """Wait until a version is ready. A compile that fails raises its error."""
    current = yield from status(session, name, version)
    return (yield from _settle(session, current, timeout, lambda _: None))


def _settle(
    session: Session, current: Status, timeout: float | None, on_stage: Callable[[str], None]
) -> Steps[Status]:
    """By polling: a proxy would cut one request that stays silent for a whole compile."""
    start, pause = time.monotonic(), _FIRST_POLL
    name, version = current["name"], current["version"]
    while current["state"] in ("queued", "compiling"):
        if timeout is not None and time.monotonic() - start >= timeout:
            raise TimedOut(f"{name} version {version} is still {current['state']}")
        on_stage(current["stage"] or current["state"])
        yield pause
        pause = min(1.3 * pause, _LONGEST_POLL)
        current = yield from status(session, name, version)
    if current["error"]:
        raise error_of({**current["error"], "version": version}, 422)
    return current


def infer(
    session: Session,
    name: str,
    inputs: Mapping[str, ArrayLike] | ArrayLike,
    version: Version | None = None,
    *,
    outputs: str | Sequence[str] = (),
    signature: str | None = None,
    deadline: float | None = None,
    priority: int | None = None,
) -> Steps[tensors.Outputs]:
    """Run a model. Arrays go as they are; lists and an unnamed input cost one more request."""
    named: Any = inputs
    if not tensors.is_typed(inputs):
        ports = yield from metadata(session, name, version, signature=signature)
        named = tensors.fit(inputs, ports)
    microseconds = None if deadline is None else max(1, round(1e6 * deadline))
    parameters = {"signature": signature, "timeout": microseconds, "priority": priority}
    body = tensors.encode(
        named,
        [outputs] if isinstance(outputs, str) else outputs,
        {key: value for key, value in parameters.items() if value is not None},
    )
    response = yield from session.ask("POST", f"{_path(name, version)}/infer", None, body)
    try:
        return tensors.decode(response)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        text = f"{response.url} did not answer with tensors: {error!r}"
        raise error_of({"error": text, "code": "invalid_reply"}, response.status_code) from None


def status(session: Session, name: str, version: Version | None = None) -> Steps[Status]:
    """State, engine and compile report; with no version, those of the newest."""
    return session.document("GET", f"{_path(name, version)}/status")


def metadata(
    session: Session, name: str, version: Version | None = None, *, signature: str | None = None
) -> Steps[Metadata]:
    """The inputs and outputs of the version that would answer, or of one of its signatures."""
    return session.document("GET", _path(name, version), {"signature": signature})


def example(session: Session, name: str, version: Version | None = None) -> Steps[dict[str, Array]]:
    """Inputs that the model is known to take."""
    request = yield from session.document("GET", f"{_path(name, version)}/example")
    return tensors.inputs_of(request)


def models(session: Session) -> Steps[list[Model]]:
    """Every model, with its versions and aliases."""
    found: list[Model] = []
    after: str | None = ""
    while after is not None:
        page = yield from session.document("GET", "/v2/models", {"after": after})
        found += page["models"]
        after = page["next"]
    return found


def graph(
    session: Session, name: str, version: Version | None = None, **options: Unpack[GraphOptions]
) -> Steps[Graph]:
    """Nodes and edges at one stage of the compile."""
    return session.document("GET", f"{_path(name, version)}/graph", options)


def drawing(
    session: Session,
    name: str,
    version: Version | None = None,
    *,
    format: Literal["svg", "png", "pdf", "dot"] = "svg",
    **options: Unpack[GraphOptions],
) -> Steps[bytes]:
    """The graph as a picture."""
    query = {"format": format, **options}
    return (yield from session.ask("GET", f"{_path(name, version)}/graph", query)).content


def optimizer(session: Session, name: str, version: Version | None = None) -> Steps[Optimizer]:
    """The hyperparameters and state that a training optimizer left in the upload."""
    return session.document("GET", f"{_path(name, version)}/optimizer")


def optimizer_tensor(
    session: Session, name: str, tensor: str, version: Version | None = None
) -> Steps[Array]:
    """One tensor of that state."""
    path = f"{_path(name, version)}/optimizer/tensors/{_segment(tensor)}"
    array: Array = np.load(io.BytesIO((yield from session.ask("GET", path)).content))
    return array


def aliases(session: Session, name: str) -> Steps[dict[str, Weights]]:
    """Each alias of a model, with the weights of its versions."""
    for model in (yield from models(session)):
        if model["name"] == name:
            return {alias: each["weights"] for alias, each in model["aliases"].items()}
    raise NotFound(f"there is no model {name!r}")


def set_alias(
    session: Session, name: str, alias: str, target: Version | Mapping[Any, float]
) -> Steps[AliasChange]:
    """Point an alias at one version, or share it out by weight, as in `{1: 90, 2: 10}`."""
    weights = target if isinstance(target, Mapping) else {target: 100}
    text = orjson.dumps({"weights": {str(version): share for version, share in weights.items()}})
    body = Body([text], {"content-type": "application/json"})
    path = f"{_path(name)}/aliases/{_segment(alias)}"
    return session.document("PUT", path, None, body)


def delete_alias(session: Session, name: str, alias: str) -> Steps[None]:
    yield from session.ask("DELETE", f"{_path(name)}/aliases/{_segment(alias)}")


def delete(session: Session, name: str, version: Version | None = None) -> Steps[list[str]]:
    """Delete one version or, with none given, all. Returns their numbers."""
    deleted: list[str] = (yield from session.document("DELETE", _path(name, version)))["deleted"]
    return deleted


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
