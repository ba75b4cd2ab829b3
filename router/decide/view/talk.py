"""Talk that the Router did not decide, in brief: what went straight to a session, and what was said around a trigger.

Each line names its trigger as `id`, by which a deletion or a purge finds it.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, zip_longest

from sqlalchemy import ColumnElement, Select, bindparam, func, select, union_all

from nightdesk.router.decide.view import times
from nightdesk.router.intake.earlier import NOT_FOR_US
from nightdesk.shared.base.text import Event, headline, json_line, new_event, optional, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Lookup
from nightdesk.shared.db.schema import Session, Thread, Trigger
from nightdesk.shared.domain.work import inbox
from nightdesk.shared.model.context import History

_CHARS = 200
_TO_EACH = 3  # messages to one session
_BEFORE_EACH, _AFTER_EACH = 6, 3  # messages around one request
_NEAR_TALK = 4  # the nearest of those, for a message that is only overheard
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


def _neighbours(*where: ColumnElement[bool]) -> Select[int]:
    said = select(Trigger.id).where(Trigger.kind == "message", Trigger.withheld.is_(None), *where)
    before = said.where(Trigger.id < bindparam("at")).order_by(Trigger.id.desc()).limit(_BEFORE_EACH)
    after = said.where(Trigger.id > bindparam("at")).order_by(Trigger.id).limit(_AFTER_EACH)
    return select(union_all(before.subquery().select(), after.subquery().select()).subquery().c.id)


_SAME_ROOM = select(Thread.id).filter_by(**{name: bindparam(name) for name in ("space", "source", "room")})
_IN_THREAD = _neighbours(Trigger.thread_id == bindparam("thread"))
_IN_ROOM = _neighbours(
    Trigger.thread_id.in_(_SAME_ROOM.order_by(Thread.id.desc()).limit(10 * _BEFORE_EACH)),
    Trigger.created_at > bindparam("since"),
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


def around(tx: Tx, triggers: Sequence[Trigger], history: History, room: int, zone: str) -> list[Event]:
    """Return lines, of about `room` tokens, for the talk around these messages that was kept from the Router.

    That is what the sift has passed over or that waits for another call, and for a request also what rules dropped.
    """
    said = [t for t in triggers if t.kind == "message" or (t.addressed and t.kind != "reminder")]
    near = _near(tx, sorted(said, key=lambda trigger: not trigger.addressed))
    wanted = {number for numbers in near.values() for number in numbers} - {trigger.id for trigger in triggers}
    rows = {each.id: each for each in tx.rows(Trigger, id=list(wanted))}
    unheard = [[rows[n] for n in numbers if n in rows and _is_unheard(rows[n], t)] for t, numbers in near.items()]
    lines: dict[Trigger, Event] = {}
    for each in filter(None, dict.fromkeys(chain(*zip_longest(*unheard)))):  # the nearest to each go first
        if not any(f'"id": "{each.ref}"' in step.content for step in history.steps):
            place = {"thread": each.thread.name, **optional(room=each.thread.room_name)}
            line = new_event("earlier", **place) | _fields(each, tx.now, zone)
            if (room := room - tokens(json_line(line))) < 0 and lines:
                break
            lines[each] = line
    return [lines[each] for each in sorted(lines, key=lambda each: (each.said_at, each.id))]


def _near(tx: Tx, triggers: Sequence[Trigger]) -> dict[Trigger, list[int]]:
    """Return the ids of the messages around each, nearest first: in its thread, or in its room if it begins one."""
    in_threads = tx.lookups([Lookup(_IN_THREAD, at=t.id, thread=t.thread_id) for t in triggers])
    found = {t: {number for (number,) in rows} for t, rows in zip(triggers, in_threads, strict=True)}
    first = [t for t in triggers if t.thread.room and all(number > t.id for number in found[t])]
    for trigger, rows in zip(first, tx.lookups([_in_room(t) for t in first]), strict=True):
        found[trigger] |= {number for (number,) in rows}
    nearest = {t: [n for _, n in sorted((abs(n - t.id), n) for n in numbers)] for t, numbers in found.items()}
    return {t: numbers if t.addressed or t.follows else numbers[:_NEAR_TALK] for t, numbers in nearest.items()}


def _in_room(trigger: Trigger) -> Lookup:
    thread, since = trigger.thread, trigger.created_at - _ROOM_SECONDS
    return Lookup(_IN_ROOM, at=trigger.id, since=since, space=thread.space, source=thread.source, room=thread.room)


def _is_unheard(message: Trigger, by: Trigger) -> bool:
    if message.state == "dropped":
        return by.addressed and message.reason in NOT_FOR_US
    return message.sifted == "passed" or (message.state == "pending" and not message.addressed)


def _fields(trigger: Trigger, now: float, zone: str) -> dict[str, object]:
    when = times.at(trigger.said_at, now, zone)
    return {
        "id": trigger.ref,
        "at": when,
        **inbox.who(trigger),
        "text": headline(trigger.wording[: 10 * _CHARS], _CHARS),
    }
