import re
from argparse import ArgumentParser, Namespace

from tensorkiln.cli import UsageError, output
from tensorkiln.cli.remote import add_server, connect
from tensorkiln.cli.versions import shares_of
from tensorkiln.client import Client
from tensorkiln.client.documents import Weights
from tensorkiln.errors import NotFound, listing


def add_flags(parser: ArgumentParser) -> None:
    add_server(parser)
    add = parser.add_argument
    add("name", metavar="NAME", help="the model")
    add("alias", nargs="?", metavar="ALIAS", help="`default` answers when no version is named")
    add("targets", nargs="*", metavar="VERSION[=WEIGHT]", help="as in `2`, or `1=90 2=10`")
    add("--delete", action="store_true", help="remove the alias")


def run(flags: Namespace) -> None:
    if flags.delete and (flags.alias is None or flags.targets):
        raise UsageError("--delete takes an alias and no versions")
    with connect(flags) as client:
        if flags.delete:
            _delete(client, flags)
        elif weights := _read_weights(flags.targets):
            _set(client, flags, weights)
        else:
            _show(client, flags)


def _delete(client: Client, flags: Namespace) -> None:
    client.delete_alias(flags.name, flags.alias)
    document = {"name": flags.name, "deleted": flags.alias}
    output.done(f"Removed the alias {flags.alias}.", document, flags.json)


def _set(client: Client, flags: Namespace, weights: Weights) -> None:
    change = client.set_alias(flags.name, flags.alias, weights)
    if flags.json:
        output.dump(change)
        return
    _table({flags.alias: change["weights"]})
    if before := change["previous"]:
        undo = " ".join(f"{version}={weight}" for version, weight in before["weights"].items())
        output.say("", f"To undo: tensorkiln alias {flags.name} {flags.alias} {undo}")


def _show(client: Client, flags: Namespace) -> None:
    aliases = client.aliases(flags.name)
    if flags.alias is not None:
        if flags.alias not in aliases:
            raise NotFound(f"there is no alias {flags.alias!r}; there are {listing(aliases)}")
        aliases = {flags.alias: aliases[flags.alias]}
    if flags.json:
        output.dump({"aliases": {alias: {"weights": own} for alias, own in aliases.items()}})
    elif aliases:
        _table(aliases)
    else:
        output.say(f"{flags.name} has no aliases.")


def _table(aliases: dict[str, Weights]) -> None:
    rows = [(alias, *share) for alias, own in aliases.items() for share in shares_of(own).items()]
    output.table(("ALIAS", "VERSION", "SHARE"), rows)


def _read_weights(targets: list[str]) -> Weights:
    given: dict[str, str | None] = {}
    for target in " ".join(targets).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]+)(?:[=:]([0-9]*\.?[0-9]+)%?)?", target)
        if not match or match[1] in given:
            raise UsageError(f"{target!r} is not VERSION or VERSION=WEIGHT, or repeats a version")
        given[match[1]] = match[2]
    if any(given.values()) and not all(given.values()):
        raise UsageError("give a weight for every version, or for none")
    return {version: float(weight or 100) for version, weight in given.items()}
