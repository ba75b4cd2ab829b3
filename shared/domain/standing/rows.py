"""The standing of a row of any of the three kinds."""

from collections.abc import Sequence

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Session, Trigger
from nightdesk.shared.domain.standing import messages, sessions, triggers
from nightdesk.shared.domain.standing.base import Standing


def of(tx: Tx, row: Session | Trigger | Message) -> Standing:
    if isinstance(row, Session):
        return sessions.of(tx, row)
    return triggers.of(tx, row) if isinstance(row, Trigger) else messages.of(row)


def read_ahead(tx: Tx, rows: Sequence[object]) -> None:
    """Make the queries for a list's standings once, in a transaction that goes on to change nothing."""
    sessions.read_ahead(tx, [row for row in rows if isinstance(row, Session)])
    if found := [row for row in rows if isinstance(row, Trigger)]:
        triggers.read_ahead(tx, found)
