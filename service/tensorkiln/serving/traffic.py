"""What the endpoints of a process share: the cores, the limits and the counters."""

import asyncio

from tensorkiln.serving.counters import Boards, Counters
from tensorkiln.serving.helpers import Helpers
from tensorkiln.serving.limits import Deadlines, Room
from tensorkiln.serving.scheduler import Scheduler
from tensorkiln.settings import Settings


class Traffic:
    def __init__(self, settings: Settings, cores: int, boards: Boards) -> None:
        self.settings = settings
        self.scheduler = Scheduler(cores)
        self.room = Room(settings.max_queue_bytes)
        self.deadlines = Deadlines()
        self.helpers = Helpers(cores)
        self.turn_on_loop = asyncio.Lock()
        """Held to convert a message of middle size, so that a tick has one at most."""
        self.counters = Counters(boards)
