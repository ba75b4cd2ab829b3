"""The pages that show the whole service: its timeline, spending, memories and health."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import select

from nightdesk.router.web import channel_faults
from nightdesk.router.web.api.machines import unrevoked
from nightdesk.router.web.dashboard.visit import ROWS, Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Memory, Schedule, Session, StreamStep, Tally
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.work import budgets, sessions
from nightdesk.shared.turns import halt_state

_SPANS = {"hour": 3600, "day": 86400, "week": 7 * 86400}
_BARS = 40
_DAYS = 14


def timeline(tx: Tx, visit: Visit) -> Values:
    chosen = show if (show := visit.asked.get("show")) in _SPANS and show else "day"
    since, tasks = tx.now - _SPANS[chosen], select(Session).where(*sessions.TASKS).limit(_BARS)
    found = [
        *tx.scalars(tasks.where(Session.state.in_(LIVE)).order_by(Session.id.desc())),
        *tx.scalars(tasks.where(Session.ended_at > since).order_by(Session.ended_at.desc())),
    ]
    shown = sorted(found[:_BARS], key=lambda session: session.began_at)
    start = max(since, shown[0].began_at) if shown else since
    end = max([start + 1, *(session.ended_at or tx.now for session in shown)])

    def percent(moment: float) -> float:
        return round(100 * (max(moment, start) - start) / (end - start), 2)

    bars = [
        (s, min(percent(s.began_at), 99), max(1, percent(s.ended_at or tx.now) - percent(s.began_at))) for s in shown
    ]
    return {
        "bars": bars,
        "start": start,
        "end": end,
        "more": len(found) >= _BARS,
        "filters": list(_SPANS),
        "chosen": chosen,
    }


def spend(tx: Tx, visit: Visit) -> Values:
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


def mind(tx: Tx, visit: Visit) -> Values:
    memories, older = visit.newest(tx, Memory, select(Memory).where(~Memory.forgotten))
    stream = tx.scalars(select(StreamStep).order_by(StreamStep.id.desc()).limit(ROWS)).all()
    return {"memories": memories, "older": older, "stream": stream}


def service(tx: Tx, visit: Visit) -> Values:
    planned = tx.scalars(select(Schedule).where(Schedule.next_at.is_not(None)).order_by(Schedule.next_at).limit(100))
    return {
        "machines": unrevoked(tx, visit.service.caller),
        "channels": {name: channel_faults.shown(tx, name, visit.service.settings) for name in visit.service.channels},
        "schedules": {each: schedules.when(each.next_at or 0, each.zone) for each in planned},
        "halted": halt_state.current(tx),
    }
