import sys
from argparse import ArgumentParser, Namespace

from tensorkiln.cli import FAILED, output
from tensorkiln.cli.remote import add_model, connect


def add_flags(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "-y", "--yes", action="store_true", help="do not ask before deleting every version"
    )


def run(flags: Namespace) -> int | None:
    name, version = flags.model
    if version is None and not flags.yes and sys.stdin.isatty():
        print(f"Delete every version of {name!r}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            return FAILED
    with connect(flags) as client:
        deleted = client.delete(name, version)
    text = f"Deleted {name} version{'s' * (len(deleted) > 1)} {', '.join(deleted)}."
    output.done(text, {"name": name, "deleted": deleted}, flags.json)
    return None
