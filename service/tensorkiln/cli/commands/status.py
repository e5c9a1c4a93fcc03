from argparse import ArgumentParser, Namespace

from tensorkiln.cli import FAILED
from tensorkiln.cli.remote import add_model, connect
from tensorkiln.cli.versions import show_status
from tensorkiln.errors import KilnError


def add_flags(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--wait", action="store_true", help="wait until the compile has ended")


def run(flags: Namespace) -> int | None:
    name, version = flags.model
    with connect(flags) as client:
        try:
            status = client.wait(name, version) if flags.wait else client.status(name, version)
        except KilnError as error:
            if error.version is None:
                raise
            # The compile has failed, and its status tells more than its error.
            status = client.status(name, error.version)
        show_status(client, status, flags.json)
    return FAILED if status["state"] == "failed" else None
