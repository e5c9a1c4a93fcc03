"""The compile worker: claim a job, compile it in the sandbox, publish the result."""

import signal
from contextlib import closing, suppress

from tensorkiln.settings import WorkerSettings
from tensorkiln.worker.loop import Worker


def run_worker(settings: WorkerSettings, *, replica: bool = False) -> None:
    """Work until SIGTERM or SIGINT, and then hand back the job in progress."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), closing(Worker(settings, replica=replica)) as worker:
        worker.run()


def run_builder(settings: WorkerSettings) -> None:
    """What a server with `--no-compile` runs, in case no worker has hardware like its own."""
    run_worker(settings, replica=True)
