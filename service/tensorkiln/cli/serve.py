"""`serve` and `worker`, whose flags are the fields of their settings."""

import argparse
import sys
from contextlib import suppress

from pydantic import ByteSize, ValidationError

from tensorkiln import logs
from tensorkiln.errors import KilnError
from tensorkiln.settings import Settings, WorkerSettings

_SETTINGS: dict[str, type[WorkerSettings]] = {"serve": Settings, "worker": WorkerSettings}


def add_settings(command: argparse.ArgumentParser, name: str) -> None:
    command.set_defaults(run="serve:run", refuse=command.error)
    command.epilog = "Each flag is also the variable TENSORKILN_<FLAG>. Sizes read like 512MiB."
    for key, field in _SETTINGS[name].model_fields.items():
        default = field.default
        shown = default.human_readable() if isinstance(default, ByteSize) else default
        note = f" (default: {shown})" if default and not field.default_factory else ""
        command.add_argument(
            _flag(key),
            action="store_true" if field.annotation is bool else "store",
            default=argparse.SUPPRESS,
            help=f"{field.description}{note}".replace("%", "%%"),
        )


def run(flags: argparse.Namespace) -> None:
    kind = _SETTINGS[flags.command]
    try:
        settings = kind(**{n: value for n, value in vars(flags).items() if n in kind.model_fields})
    except ValidationError as error:
        faults = ([*(_flag(str(n)) for n in e["loc"][:1]), e["msg"]] for e in error.errors())
        flags.refuse("; ".join(map(": ".join, faults)))
    try:
        with suppress(KeyboardInterrupt):
            _start(settings)
    except (KilnError, OSError) as error:
        sys.exit(f"tensorkiln: {logs.without_secrets(str(error))}")


def _start(settings: WorkerSettings) -> None:
    # Imported late, which keeps --help quick.
    from tensorkiln import supervisor

    logs.configure(settings)
    if isinstance(settings, Settings):
        supervisor.serve(settings)
    else:
        from tensorkiln.store.migrate import migrate
        from tensorkiln.worker import run_worker

        migrate(settings)
        run_worker(settings)


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
