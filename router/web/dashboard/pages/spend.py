"""The page of what model calls have cost, and of who waits at which cap."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import get_args

from sqlalchemy import select

from nightdesk.router.web.api import control
from nightdesk.router.web.dashboard.visit import ROWS, Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Owner, Session, Tally
from nightdesk.shared.domain.work import budgets

_DAYS = 14
_PERIODS = {"today": 1, "7 days": 7, "30 days": 30}
_GROUPS: dict[str, control.By] = {by: by for by in reversed(get_args(control.By)) if by != "day"}


def load(tx: Tx, visit: Visit) -> Values:
    """Load the whole service's spending for an operator. Others see their own, as the rest includes private work."""
    caps, whole = visit.service.settings.budget, visit.service.caller.is_operator
    days = _days(tx, "" if whole else f"person:{visit.service.caller.name}")
    measure = "usd" if any(day.usd for day in days) else "tokens"
    by, period = _GROUPS.get(visit.asked.get("by", ""), "session"), visit.asked.get("show", "")
    period = period if period in _PERIODS else "today"
    spent = control.spent(tx, by, _PERIODS[period], ROWS)
    full = budgets.at_daily_caps(tx, caps)
    return {
        "days": [(day, 100 * getattr(day, measure) / (max(getattr(d, measure) for d in days) or 1)) for day in days],
        "limits": budgets.limits(caps, "daily" if whole else "person_daily", days[0]),
        "at_daily_caps": _at_daily_caps(tx, visit, full),
        "full": full,
        "share": budgets.LOW_PRIORITY_SHARE,
        "at_own_caps": _held(tx, "session")[:ROWS],
        "spent": [(row, tx.find(Session, row.key) if by == "session" and row.key else None) for row in spent.items],
        "more": spent.more,
        "groups": list(_GROUPS),
        "by": by,
        "periods": list(_PERIODS),
        "period": period,
    }


def _days(tx: Tx, scope: str) -> list[Tally]:
    today = datetime.fromtimestamp(tx.now, UTC).date()
    names = [(today - timedelta(back)).isoformat() for back in range(_DAYS)]
    known = {row.day: row for row in tx.rows(Tally, day=names, scope=scope)}
    days = [known.get(day) or budgets.nothing_spent(day, scope) for day in names]
    while len(days) > 1 and not days[-1].tokens:
        days.pop()
    return days


def _at_daily_caps(tx: Tx, visit: Visit, full: list[str | None]) -> dict[str | None, list[Session]]:
    """Return who is at a daily cap, None being the whole service, with the visible sessions that wait there."""
    caller, found = visit.service.caller, defaultdict[str | None, list[Session]](list)
    for person in full:
        if caller.is_operator or person in (None, caller.name):
            found[person] = []
    if tx.first(Owner, held_by="daily"):  # which may be only a Router
        found[None] = _held(tx, "daily")
    for session in _held(tx, "person_daily"):
        found[session.root.requester].append(session)
    return found


def _held(tx: Tx, cap: str) -> list[Session]:
    """Return the tasks that wait at this cap, themselves or through a fork."""
    numbers = [Session.number_of(name) for name in tx.scalars(select(Owner.id).where(Owner.held_by == cap))]
    return list(dict.fromkeys(session.root for session in tx.rows(Session, id=list(filter(None, numbers)))))
