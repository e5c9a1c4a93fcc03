"""Which engines must run in a confined child. Kept by recipe, beside the portable model."""

import time

from tensorkiln.documents import Portable, Quarantine
from tensorkiln.store.database import Database
from tensorkiln.store.outcomes import sharing
from tensorkiln.store.schema import portables

_MOST_DOUBLINGS = 7


def impose(database: Database, prefix: str, reason: str, seconds: float | None) -> None:
    """Confine the recipe that starts with `prefix`. With no `seconds`, it is for good.

    A term doubles each time, so that waiting it out does not buy crashes at a steady rate.
    """
    query = portables.select().where(portables.c.recipe.startswith(prefix))
    with database.read() as connection:
        found = connection.execute(query).first()
    if found is None:
        return
    with database.change(sharing(found.recipe)) as connection:
        # Read again, now that no other writer can come between.
        for row in connection.execute(query).all():
            portable = Portable.model_validate(row.document)
            former = portable.quarantine
            if former and former.in_force and (seconds or former.until is None):
                continue
            strikes = former.strikes if former else 0
            until = seconds and time.time() + seconds * 2 ** min(strikes, _MOST_DOUBLINGS)
            portable.quarantine = Quarantine(reason=reason, until=until, strikes=strikes + 1)
            update = portables.update().filter_by(recipe=row.recipe)
            connection.execute(update.values(document=portable.model_dump(mode="json")))
