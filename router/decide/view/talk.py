"""Talk that the Router did not decide, in brief: what went straight to a session, and what came before a request.

Each line names its trigger as `id`, by which a deletion or a purge finds it.
"""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import bindparam, func, select

from nightdesk.router.decide.view import times
from nightdesk.router.intake.earlier import NOT_FOR_US
from nightdesk.shared.base.text import Event, headline, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Session, Thread, Trigger
from nightdesk.shared.domain.work import inbox
from nightdesk.shared.model.context import History

_CHARS = 200
_TO_EACH = 3  # messages to one session
_BEFORE_EACH = 6  # messages before one request
_REQUESTS = 5
_ROOM_SECONDS = 3600  # a thread is one subject from its start, but a room is not

_PLACE = func.row_number().over(partition_by=Trigger.session_id, order_by=Trigger.id.desc()).label("place")
_FORWARDED = (
    select(Trigger.id, _PLACE)
    .where(Trigger.session_id.in_(bindparam("ids")), Trigger.role != "bot")
    .where(Trigger.state + "" == "forwarded")  # an expression, or SQLite reads every forwarded trigger by its state
    .where(Trigger.withheld.is_(None), Trigger.edit_of.is_(None))
    .subquery()
)
_LATEST = (
    select(_FORWARDED.c.id)
    .where(_FORWARDED.c.place <= _TO_EACH)
    .order_by(_FORWARDED.c.place, _FORWARDED.c.id.desc())
    .limit(bindparam("most"))
)


def to_sessions(tx: Tx, sessions: list[int], most: int, zone: str, *, only_news: bool) -> defaultdict[int, list[Event]]:
    """Return lines for the latest messages to each session, `most` in all. `only_news` leaves out older ones."""
    latest = [number for (number,) in tx.columns(_LATEST, ids=sessions, most=most)]
    found = defaultdict[int, list[Event]](list)
    for trigger in tx.rows(Trigger, id=latest) if latest else ():
        if trigger.session_id and (trigger.router_unaware or not only_news):
            to = new_event("said", to=Session.ref_of(trigger.session_id))
            found[trigger.session_id].append(to | _fields(trigger, tx.now, zone))
    return found


def before(tx: Tx, triggers: Sequence[Trigger], history: History, zone: str) -> list[Event]:
    """Return lines for the talk that rules kept from the Router just before these requests, which they may be about."""
    asking = [trigger for trigger in triggers if trigger.addressed and trigger.kind != "reminder"]
    found = {unheard for request in asking[:_REQUESTS] for unheard in _unheard(tx, request)}
    found = {each for each in found if not any(f'"id": "{each.ref}"' in step.content for step in history.steps)}
    return [
        new_event("earlier", thread=each.thread.name, **optional(room=each.thread.room_name))
        | _fields(each, tx.now, zone)
        for each in sorted(found, key=lambda each: (each.said_at, each.id))
    ]


def _unheard(tx: Tx, request: Trigger) -> list[Trigger]:
    """Return the unheard ones among the latest messages in the request's thread, or in its room if it begins one."""
    thread = request.thread
    said = select(Trigger).where(Trigger.id < request.id, Trigger.kind == "message", Trigger.withheld.is_(None))
    said = said.order_by(Trigger.id.desc()).limit(_BEFORE_EACH)
    latest = tx.scalars(said.where(Trigger.thread_id == thread.id)).all()
    if thread.room and not latest:
        same = select(Thread.id).filter_by(space=thread.space, source=thread.source, room=thread.room)
        newest = same.order_by(Thread.id.desc()).limit(10 * _BEFORE_EACH)
        lately = Trigger.created_at > request.created_at - _ROOM_SECONDS
        latest = tx.scalars(said.where(Trigger.thread_id.in_(newest), lately)).all()
    return [each for each in latest if each.state == "dropped" and each.reason in NOT_FOR_US]


def _fields(trigger: Trigger, now: float, zone: str) -> dict[str, object]:
    when = times.at(trigger.said_at, now, zone)
    return {
        "id": trigger.ref,
        "at": when,
        **inbox.who(trigger),
        "text": headline(trigger.wording[: 10 * _CHARS], _CHARS),
    }
