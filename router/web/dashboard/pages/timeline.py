"""The page that shows sessions along the time that they ran."""

from sqlalchemy import select

from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Session
from nightdesk.shared.domain.work import sessions

_SPANS = {"hour": 3600, "day": 86400, "week": 7 * 86400}
_BARS = 40


def load(tx: Tx, visit: Visit) -> Values:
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
