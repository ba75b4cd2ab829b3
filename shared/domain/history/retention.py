"""Whether this store's old bookkeeping is deleted, and how far that has come."""

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Retention
from nightdesk.shared.settings.main import Settings


def state(tx: Tx) -> Retention:
    """Return the store's one row, or a new one that is not yet stored."""
    return tx.get(Retention, 1) or Retention(id=1, upgraded=False, changes=0, inbox=0, jobs=0, usage=0)


def is_on(tx: Tx, settings: Settings) -> bool:
    return not state(tx).upgraded if settings.retention.enabled is None else settings.retention.enabled


def results_days(tx: Tx, settings: Settings) -> int | None:
    """Return how long machines keep their copies of results, or None for as long as the workspace."""
    return settings.retention.events_days if is_on(tx, settings) else None
