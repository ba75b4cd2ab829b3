"""What any template may ask about a row: how it stands, and what it has cost."""

from functools import cache, partial

from nightdesk.router.web.dashboard.visit import Values
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Tally
from nightdesk.shared.domain.standing import dismissals, rows, sessions


def for_templates(tx: Tx) -> Values:
    return {
        "standing": cache(partial(rows.of, tx)),
        "waiting_for": lambda session: sessions.waiting_for(session, sessions.facts_about(tx, session)),
        "cap_of": lambda session: facts.own.held_by if (facts := sessions.facts_about(tx, session)) else None,
        "can_dismiss": lambda row: not row.dismissed and dismissals.is_failure(tx, row),
        "cost_of": lambda session: tx.get(Tally, ("", f"session:{session.id}")),  # a fork's counts as its root's
    }
