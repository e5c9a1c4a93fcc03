from argparse import ArgumentParser, Namespace

from tensorkiln.cli.fields import read_fields
from tensorkiln.cli.service import add_settings, run_service
from tensorkiln.settings import WorkerSettings
from tensorkiln.store.migrate import migrate
from tensorkiln.worker import run_worker


def add_flags(parser: ArgumentParser) -> None:
    add_settings(parser, WorkerSettings)


def run(flags: Namespace) -> None:
    run_service(_work, read_fields(flags, WorkerSettings))


def _work(settings: WorkerSettings) -> None:
    migrate(settings)
    run_worker(settings)
