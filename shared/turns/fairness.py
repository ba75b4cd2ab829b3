"""Chooses whose session gets a slot when there are too few."""

from collections.abc import Callable

from sqlalchemy import Text, cast, literal, select

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session


def next_in_lane(tx: Tx, lane: int, rank: Callable[[str], tuple[int, int]]) -> Owner | None:
    """Return the owner of the due session that has waited longest, of the person whose `rank` is lowest."""
    owns = Owner.id == literal(Session.prefix) + cast(Session.id, Text)
    due = select(Session.requester, Owner.id).join(Owner, owns).where(Session.agent.is_(None))
    due = due.where(Session.state.in_(("queued", "running")), Owner.lane == lane, Owner.due_at <= tx.now)
    first: dict[str, str] = {}
    for person, name in tx.execute(due.order_by(Owner.due_at, Session.id)):
        first.setdefault(person, name)
    return tx.get(Owner, first[min(first, key=rank)]) if first else None
