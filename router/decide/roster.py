"""The live sessions that the Router is shown. They come from SQL for every batch, so a rebuilt context forgets none.

A space may have thousands that are parked, so only a few from the end of an index are looked at.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import bindparam, func, select, union

from nightdesk.shared.base.text import Event, headline, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Link, Session, Thread, Trigger
from nightdesk.shared.domain.team import lists

_THREADS = 5

_LIVE = (Session.space == bindparam("space"), Session.ended_at.is_(None), Session.parent_id.is_(None))
_NEWEST = select(Session.id).where(*_LIVE).order_by(Session.id.desc()).limit(bindparam("most"))
_IN_THREADS = select(Link.session_id).where(Link.thread_id.in_(bindparam("threads")))
_SAME_SENDER = Session.requester.in_(bindparam("senders"))
_CANDIDATES = union(_IN_THREADS, _NEWEST.where(_SAME_SENDER).subquery().select(), _NEWEST.subquery().select())
_SHOWN = Session.state, Session.requester, Session.speculative, Session.following, Session.question, Session.brief
_NEAREST = (
    select(Session.id, *_SHOWN)
    .where(Session.id.in_(_CANDIDATES), *_LIVE)
    .order_by(Session.id.in_(_IN_THREADS).desc(), _SAME_SENDER.desc(), Session.id.desc())
    .limit(bindparam("most"))
)
_NAMES = (
    select(Link.session_id, Thread.name).join(Thread).where(Link.session_id.in_(bindparam("ids"))).order_by(Thread.id)
)
_COUNT = select(func.count()).select_from(Session).where(*_LIVE)


def events(tx: Tx, space: str, triggers: Sequence[Trigger], most: int) -> list[Event]:
    """Return events for up to `most` live sessions: first the batch's threads', then its senders', then the newest."""
    near, senders = list({t.thread_id for t in triggers}), list({t.sender for t in triggers})
    listed = sorted(tx.columns(_NEAREST, space=space, most=most, threads=near, senders=senders))
    threads = defaultdict(list)
    for number, name in tx.columns(_NAMES, ids=[session.id for session in listed]) if listed else ():
        threads[number].append(name)
    others = tx.columns(_COUNT, space=space)[0][0] - most if len(listed) == most else 0
    found: list[Event] = []
    for session in listed:
        names, question = threads[session.id], headline(session.question or "")
        event = new_event("session", session=Session.ref_of(session.id), state=session.state)
        event |= {"requester": session.requester, "threads": names[:_THREADS]}
        event |= optional(more_threads=len(names[_THREADS:]), speculative=session.speculative)
        event |= optional(follows_its_pull_request=session.following, asks=question)
        found.append(event | {"brief": headline(session.brief, 160)})
    return [*found, *lists.unlisted("sessions", others)]
