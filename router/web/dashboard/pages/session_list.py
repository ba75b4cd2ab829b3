"""The page that lists sessions."""

from sqlalchemy import ColumnElement, select

from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Session
from nightdesk.shared.domain.work import sessions

_FILTERS: dict[str, tuple[ColumnElement[bool], ...]] = {
    "all": (),
    "live": (Session.state.in_(LIVE),),
    "done": (Session.state == "done",),
    "failed": (Session.state == "failed", ~Session.speculative),
    "failed in silence": (Session.state == "failed", Session.speculative.is_(True)),
    "stopped": (Session.state == "stopped",),
}


def load(tx: Tx, visit: Visit) -> Values:
    chosen = show if (show := visit.asked.get("show")) in _FILTERS and show else "all"
    rows, older = visit.newest(tx, Session, select(Session).where(*sessions.TASKS, *_FILTERS[chosen]))
    return {"sessions": rows, "older": older, "filters": list(_FILTERS), "chosen": chosen}
