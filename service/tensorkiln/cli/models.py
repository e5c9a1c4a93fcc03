"""The commands that manage models."""

import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tensorkiln.cli import FAILED, output
from tensorkiln.cli.status import engine_of, show_status, state_of
from tensorkiln.client import Client, Model, Status, UploadOptions
from tensorkiln.client.documents import Weights
from tensorkiln.errors import KilnError, NotFound, listing


def connect(flags: Namespace) -> Client:
    return Client(flags.url, flags.key, timeout=flags.timeout)


def given(flags: Namespace, names: Any) -> Any:
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def upload(flags: Namespace) -> None:
    *names, path = flags.items
    if len(names) > 1:
        flags.refuse("give one file or folder, and any more files with --external-data")
    if names and Path(names[0]).is_file() and Path(names[0]).suffix:
        flags.refuse(f"{names[0]!r} is a file: the name comes first, and then one path")
    with connect(flags) as client:
        made = client.upload(
            names[0] if names else _name_of(Path(path)),
            path,
            external_data=flags.external_data,
            samples=flags.samples,
            checkpoint=flags.checkpoint,
            wait=not flags.no_wait,
            progress=True,
            **given(flags, UploadOptions.__annotations__),
        )
        _show(client, made, flags)


def _name_of(path: Path) -> str:
    path = path.absolute()
    stem = path.resolve().name if path.is_dir() else path.stem.removesuffix(".tar")
    return re.sub(r"[^A-Za-z0-9._-]+", "-", stem).strip("._-") or stem


def status(flags: Namespace) -> int:
    with connect(flags) as client:
        found = client.status(*flags.model)
        if flags.wait:
            try:
                found = client.wait(found["name"], found["version"])
            except KilnError as error:
                if error.version is None:
                    raise
                found = client.status(found["name"], error.version)
        _show(client, found, flags)
    return FAILED if found["state"] == "failed" else 0


def _show(client: Client, found: Status, flags: Namespace) -> None:
    if flags.json:
        output.dump(found)
        return
    try:
        # Without an engine, asking would wait for one.
        ports = client.metadata(found["name"], found["version"]) if found["engine"] else None
    except KilnError:
        ports = None
    show_status(found, ports)


def list_models(flags: Namespace) -> None:
    with connect(flags) as client:
        models = client.models()
    if flags.json:
        output.dump({"models": models})
    elif not models:
        output.say("There are no models; add one with `tensorkiln upload`.")
    else:
        output.table(
            ("NAME", "VERSION", "STATE", "FORMAT", "ENGINE", "SIZE", "ALIASES", "UPLOADED"),
            [_row(model, version) for model in models for version in model["versions"]],
        )
        for model in models:
            for note in model["notes"]:
                output.say(f"{model['name']}: {note}")


def _row(model: Model, version: Status) -> list[object]:
    shares = {name: _shares(alias["weights"]) for name, alias in model["aliases"].items()}
    aliases = [
        name if len(own) == 1 else f"{name} {own[version['version']]}"
        for name, own in shares.items()
        if version["version"] in own
    ]
    return [
        model["name"],
        version["version"],
        "unloaded" if model["unloaded"] and version["state"] == "ready" else state_of(version),
        version["format"],
        engine_of(version),
        output.size(version["size"]),
        ", ".join(aliases),
        output.moment(version["created_at"]),
    ]


def alias(flags: Namespace) -> None:
    name, *targets = flags.items or [None]
    if flags.delete and (name is None or targets):
        flags.refuse("--delete takes an alias and no versions")
    weights = _read_weights(targets, flags)
    with connect(flags) as client:
        if flags.delete:
            client.delete_alias(flags.name, name)
            done = {"name": flags.name, "deleted": name}
            return output.dump(done) if flags.json else output.say(f"Removed the alias {name}.")
        if weights:
            change = client.set_alias(flags.name, name, weights)
            if flags.json:
                return output.dump(change)
            _show_aliases({name: change["weights"]})
            if before := change["previous"]:
                undo = " ".join(f"{v}={weight}" for v, weight in before["weights"].items())
                output.say("", f"To undo: tensorkiln alias {flags.name} {name} {undo}")
            return None
        aliases = client.aliases(flags.name)
    if name is not None:
        if name not in aliases:
            raise NotFound(f"there is no alias {name!r}; there are {listing(aliases)}")
        aliases = {name: aliases[name]}
    if flags.json:
        return output.dump({"aliases": {n: {"weights": own} for n, own in aliases.items()}})
    return _show_aliases(aliases) if aliases else output.say(f"{flags.name} has no aliases.")


def _read_weights(targets: list[str], flags: Namespace) -> Weights:
    weights: Weights = {}
    for target in " ".join(targets).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]+)(?:[=:]([0-9]*\.?[0-9]+)%?)?", target)
        if not match or match[1] in weights:
            flags.refuse(f"{target!r} is not VERSION or VERSION=WEIGHT, or repeats a version")
        else:
            weights[match[1]] = float(match[2] or 100)
    if len(weights) > 1 and len(re.findall("[=:]", "".join(targets))) not in (0, len(weights)):
        flags.refuse("give a weight for every version, or for none")
    return weights


def _show_aliases(aliases: dict[str, Weights]) -> None:
    rows = [(name, *share) for name, own in aliases.items() for share in _shares(own).items()]
    output.table(("ALIAS", "VERSION", "SHARE"), rows)


def _shares(weights: Weights) -> dict[str, str]:
    total = sum(weights.values())
    return {version: f"{100 * weight / total:.4g}%" for version, weight in weights.items()}


def delete(flags: Namespace) -> int:
    name, version = flags.model
    if version is None and not flags.yes and sys.stdin.isatty():
        print(f"Delete every version of {name!r}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return FAILED
    with connect(flags) as client:
        deleted = client.delete(name, version)
    if flags.json:
        output.dump({"name": name, "deleted": deleted})
    else:
        output.say(f"Deleted {name} version{'s' * (len(deleted) > 1)} {', '.join(deleted)}.")
    return 0
