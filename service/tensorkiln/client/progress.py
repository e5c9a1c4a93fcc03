"""Tells how far an upload has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from tensorkiln.terminal import printable

UPLOADING = "uploading"


class Progress(NamedTuple):
    stage: str
    """`uploading`, then `queued`, then the stages of the compile."""
    sent: int
    total: int


Watcher: TypeAlias = Callable[[Progress], None]


@contextmanager
def watcher_for(progress: bool | Watcher) -> Iterator[Watcher]:
    """True stands for a bar on standard error, where that is a terminal or a notebook."""
    if not isinstance(progress, bool):
        yield progress
    elif not progress:
        yield lambda _: None
    else:
        with _bar() as show:
            yield show


@contextmanager
def _bar() -> Iterator[Watcher]:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not (console.is_terminal or console.is_jupyter),
    ) as bar:
        task = bar.add_task(UPLOADING, total=None)
        compiling = bar.add_task("", total=None, visible=False)

        def show(now: Progress) -> None:
            bar.update(task, completed=now.sent, total=now.total, visible=now.stage == UPLOADING)
            stage = printable(now.stage)
            bar.update(compiling, description=stage, completed=now.sent, visible=stage != UPLOADING)

        yield show
