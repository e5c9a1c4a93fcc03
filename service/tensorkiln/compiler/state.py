"""Records the training optimizer's state that an upload holds."""

from pathlib import Path

from tensorkiln.formats.original import Context, Found


def record_state(found: Found, checkpoint: Path | None, context: Context, folder: Path) -> int:
    """Called before validation. Return the bytes of state that the engine will not carry."""
    return 0
