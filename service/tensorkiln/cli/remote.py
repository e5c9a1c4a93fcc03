"""The flags that name a server and a model on it."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from typing import NamedTuple

from tensorkiln.client import Client
from tensorkiln.client.session import DEFAULT_URL


class Reference(NamedTuple):
    name: str
    version: str | None


def add_server(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("for every client command").add_argument
    add("--url", help=f"the server (default: TENSORKILN_URL, or {DEFAULT_URL})")
    add("--key", help="its key (default: TENSORKILN_KEY, which other users cannot see)")
    add("--timeout", type=seconds, default=300, help="seconds that it may stay silent (300)")
    add("--json", action="store_true", help="print JSON, errors included")


def add_model(parser: ArgumentParser) -> None:
    add_server(parser)
    parser.add_argument(
        "model", type=_reference, metavar="NAME[:VERSION]", help="VERSION is a number or an alias"
    )


def connect(flags: Namespace) -> Client:
    return Client(flags.url, flags.key, timeout=flags.timeout)


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 1000000")


def _reference(text: str) -> Reference:
    name, colon, version = text.partition(":")
    # An unset shell variable must not turn `delete NAME:$OLD` into `delete NAME`.
    if not name or (colon and not version):
        raise ArgumentTypeError(f"{text!r} is not NAME or NAME:VERSION")
    return Reference(name, version or None)
