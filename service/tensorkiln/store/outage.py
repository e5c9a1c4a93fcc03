"""Turns the failures of a remote service into quick 503s, and into one line of the log."""

import logging
import time

from tensorkiln.errors import Unavailable

log = logging.getLogger(__name__)

_LONGEST_REST_SECONDS = 2.0


class Outage:
    def __init__(self, service: str) -> None:
        self._service = service
        self._ongoing = False
        self._rest_ends = 0.0

    def begin_call(self) -> float:
        """Refuse at once if a call has just timed out, so that callers do not pile up."""
        if (now := time.monotonic()) < self._rest_ends:
            raise self._refusal()
        return now

    def failed(self, began: float, cause: object) -> Unavailable:
        """The cause names hosts and users, so it is for the log and not for clients."""
        now = time.monotonic()
        self._rest_ends = now + min(now - began, _LONGEST_REST_SECONDS)
        if not self._ongoing:
            log.error("%s is unavailable: %s", self._service, " ".join(str(cause).split())[:600])
        self._ongoing = True
        return self._refusal()

    def succeeded(self) -> None:
        if self._ongoing:
            log.info("%s is available again", self._service)
        self._ongoing = False

    def _refusal(self) -> Unavailable:
        return Unavailable(f"{self._service} is unavailable (the log has the cause); try again")
