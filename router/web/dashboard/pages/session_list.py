"""The page that lists and searches sessions."""

from sqlalchemy import exists, or_

from nightdesk.router.search.substrings import contains
from nightdesk.router.web.dashboard.listing import Condition, Listing, Tab, in_id, search_of
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Link, Session, Thread, Trigger
from nightdesk.shared.domain.work import sessions

_LIVE, _FAILED = Session.state.in_(LIVE), (Session.state == "failed") & ~Session.dismissed
_TABS = {
    "all": Tab("All"),
    "live": Tab("Live", [_LIVE]),
    "held up": Tab("Held up", [_LIVE], tone="waiting"),
    "done": Tab("Done", [Session.state == "done"]),
    "failed": Tab("Failed", [_FAILED, ~Session.speculative]),
    "failed in silence": Tab("Failed in silence", [_FAILED, Session.speculative.is_(True)]),
    "stopped": Tab("Stopped", [Session.state == "stopped"]),
    "dismissed": Tab("Dismissed", [Session.dismissed.is_(True)]),
}


def load(tx: Tx, visit: Visit) -> Values:
    where = [Session.space != spaces.THINKERS] if search_of(visit) else [*sessions.TASKS]  # a search finds forks too
    if visit.asked.get("who") == "me":
        where.append(Session.requester == visit.visitor.person)
    return Listing(Session, _TABS, _has).load(tx, visit, *where)


def _has(tx: Tx, word: str) -> Condition:
    in_thread = contains(tx, word, Thread.name, Thread.room_name)
    by_requester = Trigger.session_id == Session.id, Trigger.sender == Session.requester
    return or_(
        *in_id(Session, word),
        contains(tx, word, Session.brief, Session.requester, Session.result),
        exists().where(Link.session_id == Session.id, Thread.id == Link.thread_id, in_thread),
        exists().where(*by_requester, contains(tx, word, Trigger.name)),
    )
