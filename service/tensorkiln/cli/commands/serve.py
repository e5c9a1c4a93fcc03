from argparse import ArgumentParser, Namespace

from tensorkiln import supervisor
from tensorkiln.cli.fields import read_fields
from tensorkiln.cli.service import add_settings, run_service
from tensorkiln.settings import Settings


def add_flags(parser: ArgumentParser) -> None:
    add_settings(parser, Settings)


def run(flags: Namespace) -> None:
    run_service(supervisor.serve, read_fields(flags, Settings))
