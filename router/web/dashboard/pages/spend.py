"""The page of what model calls have cost."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import select

from nightdesk.router.web.dashboard.visit import ROWS, Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Tally
from nightdesk.shared.domain.work import budgets

_DAYS = 14


def load(tx: Tx, visit: Visit) -> Values:
    """Load the whole service's spending for the operator. Others see their own, as the rest includes private work."""
    caps, whole = visit.service.settings.budget, visit.service.caller.is_operator
    today = datetime.fromtimestamp(tx.now, UTC).date()
    names = [(today - timedelta(back)).isoformat() for back in range(_DAYS)]
    scope = "" if whole else f"person:{visit.visitor.person}"
    known = {row.day: row for row in tx.scalars(select(Tally).where(Tally.day.in_(names), Tally.scope == scope))}
    days = [known.get(day) or Tally(day=day, usd=0, tokens=0, unpriced_tokens=0) for day in names]
    while len(days) > 1 and not days[-1].tokens:
        days.pop()
    people = select(Tally).where(Tally.day == budgets.today(tx), Tally.scope.startswith("person:"))
    measure = "usd" if any(day.usd for day in days) else "tokens"
    return {
        "days": [(day, 100 * getattr(day, measure) / (max(getattr(d, measure) for d in days) or 1)) for day in days],
        "cap": caps.daily_usd if whole else caps.person_daily_usd,
        "people": tx.scalars(people.order_by(Tally.usd.desc(), Tally.tokens.desc()).limit(ROWS)).all() if whole else [],
    }
