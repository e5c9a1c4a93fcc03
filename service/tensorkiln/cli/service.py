"""What `serve` and `worker` share."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from tensorkiln import logs
from tensorkiln.cli.fields import add_fields
from tensorkiln.errors import KilnError
from tensorkiln.settings import WorkerSettings

S = TypeVar("S", bound=WorkerSettings)


def add_settings(parser: ArgumentParser, kind: type[WorkerSettings]) -> None:
    parser.usage = "%(prog)s [FLAG ...]"
    parser.epilog = "Each flag is also the variable TENSORKILN_<FLAG>. Sizes read like 512MiB."
    add_fields(parser, kind)


def run_service(service: Callable[[S], None], settings: S) -> None:
    logs.configure(settings)
    try:
        with suppress(KeyboardInterrupt):
            service(settings)
    except (KilnError, OSError) as error:
        sys.exit(f"tensorkiln: {logs.without_secrets(str(error))}")
