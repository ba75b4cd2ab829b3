"""What any template may ask about a row: how it stands, and what it has cost."""

from functools import cache

from nightdesk.router.web.dashboard.visit import Values
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Session, Tally, Trigger
from nightdesk.shared.domain.standing import dismissals, messages, sessions, triggers
from nightdesk.shared.domain.standing.base import Standing


def for_templates(tx: Tx) -> Values:
    @cache
    def facts(session: Session) -> sessions.Facts | None:
        return sessions.facts_of(tx, [session]).get(session.id)

    @cache
    def standing(row: Session | Trigger | Message) -> Standing:
        if isinstance(row, Session):
            return sessions.derive(tx, row, facts(row))
        return triggers.of(tx, row) if isinstance(row, Trigger) else messages.of(row)

    return {
        "standing": standing,
        "waiting_for": lambda session: sessions.waiting_for(session, facts(session)),
        "can_dismiss": lambda row: not row.dismissed and dismissals.is_failure(tx, row),
        "cost_of": lambda session: tx.get(Tally, ("", f"session:{session.id}")),  # a fork's counts as its root's
    }
