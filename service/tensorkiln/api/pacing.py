"""Slows the refusals of a client that retries at once, over HTTP and gRPC alike.

Such a client would otherwise take the event loop from the work that it is waiting for.
"""

from time import monotonic

from tensorkiln.errors import Overloaded

_SECONDS_APART = 0.1
_PROMPT_REFUSALS = 10


class RefusalPace:
    """One connection's."""

    def __init__(self) -> None:
        self._due = 0.0

    def delay(self, error: Exception) -> float:
        """Seconds to hold the error back. The calls of one connection wait side by side."""
        if not isinstance(error, Overloaded):
            return 0
        now = monotonic()
        earliest = now - _PROMPT_REFUSALS * _SECONDS_APART
        self._due = min(max(self._due, earliest), now) + _SECONDS_APART
        return max(self._due - now, 0)
