"""Gives a session the messages and files from before its request, so that "fix that" and "look at that" work."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, Text, cast, or_, select

from nightdesk.shared.base.text import clip, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import InboxItem, Message, Session, Thread, Trigger
from nightdesk.shared.domain.work import inbox

NOT_FOR_US = ("bot_chatter", "not_mentioned", "history")  # talk that is often the "that"
TEXT_CHARS = 4000  # of one message
_MESSAGES = 20
_CHARS = 12_000
_WITH_FILES = 10  # messages

_HAS_FILES = cast(Trigger.files, Text) != "[]"
_UNFETCHED = cast(Trigger.unfetched, Text).like("{%")


def give(tx: Tx, session: Session, triggers: Sequence[Trigger], quoted: Sequence[Trigger]) -> None:
    """Put into a new session's inbox what was last said in these threads, or in their rooms if they are new."""
    talk = _talk(triggers)
    threads = {trigger.thread for trigger in triggers}
    where = _in_threads(threads)
    if not (rows := _latest(tx, talk, where)):
        rows = _latest(tx, talk, _in_rooms(threads))
        where = _lately(tx, talk, _in_rooms(threads))
    chosen: list[Trigger | Message] = []
    room, versions = _CHARS, {trigger.current for trigger in triggers}
    for row in dict.fromkeys([*(each for each in quoted if not each.withheld), *rows]):
        if isinstance(row, Trigger):
            if row.current in versions and not row.files:
                continue
            versions.add(row.current)
        if len(chosen) == _MESSAGES or (room := room - len(_text(row))) < 0:
            inbox.put(tx, session, "task", new_event("unlisted_earlier", recall={"open": row.thread.ref}))
            break
        chosen.append(row)
    _put(tx, session, [*chosen, *_newest(tx, talk.where(_HAS_FILES), where, _WITH_FILES)], threads, "task")


def give_files(tx: Tx, session: Session, triggers: Sequence[Trigger]) -> None:
    """Give a steered session the files that it lacks from these threads, or from their rooms since it began."""
    if not triggers:
        return
    given = select(InboxItem.trigger_id).where(InboxItem.session_id == session.id, InboxItem.trigger_id.is_not(None))
    missed = _talk(triggers).where(_HAS_FILES, Trigger.id.not_in(given))
    threads = {trigger.thread for trigger in triggers}
    where = _in_threads(threads)
    if not _newest(tx, _talk(triggers), where, 1):
        where = _lately(tx, _talk(triggers), _in_rooms(threads)) & (Trigger.created_at >= session.created_at)
    _put(tx, session, _newest(tx, missed, where, _WITH_FILES), threads, "steer")


def unfetched(tx: Tx, thread: Thread | None, space: str, room: str | None) -> list[Trigger]:
    """Return the messages, newest first, with unfetched files that a request in this thread would bring along."""
    talk = _talk([])
    where = _in_threads({thread} if thread else set())
    if room and not _newest(tx, talk, where, 1):
        where = _lately(tx, talk, (Thread.space == space) & (Thread.room == room))
    posted = _newest(tx, talk.where(_HAS_FILES | _UNFETCHED), where, _WITH_FILES)
    return [trigger for trigger in posted if trigger.unfetched]


def _talk(triggers: Sequence[Trigger]) -> Select[Trigger]:
    """Return a query for the messages before these triggers, without dropped ones that no prompt may hold."""
    # A dropped edit is read through its message, unless it is all that we have of that.
    overheard = Trigger.reason.in_(("edit", *NOT_FOR_US)) & ((Trigger.kind != "edit") | Trigger.edit_of.is_(None))
    shown = or_(Trigger.state != "dropped", overheard)
    query = select(Trigger).join(Thread).where(shown, Trigger.kind != "report", Trigger.withheld.is_(None))
    ids = [trigger.id for trigger in triggers]
    return query.where(Trigger.id < max(ids), Trigger.id.not_in(ids)) if ids else query


def _in_threads(threads: set[Thread]) -> ColumnElement[bool]:
    return Thread.id.in_([thread.id for thread in threads])


def _in_rooms(threads: set[Thread]) -> ColumnElement[bool]:
    rooms = [thread.room for thread in threads if thread.room]
    return Thread.space.in_([thread.space for thread in threads]) & Thread.room.in_(rooms)


def _lately(tx: Tx, talk: Select[Trigger], where: ColumnElement[bool]) -> ColumnElement[bool]:
    """Return a condition for only the latest messages. A thread is one subject from its start, but a room is not."""
    return Trigger.id.in_([trigger.id for trigger in _newest(tx, talk, where, _MESSAGES)])


def _newest(tx: Tx, talk: Select[Trigger], where: ColumnElement[bool], most: int) -> Sequence[Trigger]:
    return tx.scalars(talk.where(where).order_by(Trigger.id.desc()).limit(most)).all()


def _latest(tx: Tx, talk: Select[Trigger], where: ColumnElement[bool]) -> list[Trigger | Message]:
    ours = select(Message).join(Thread).where(where, ~Message.quotes_outsider, ~Message.quotes_withheld)
    rows: list[Trigger | Message] = [*_newest(tx, talk, where, _MESSAGES + 1)]  # one more shows that there are more
    rows += tx.scalars(ours.order_by(Message.id.desc()).limit(_MESSAGES + 1))
    return sorted(rows, key=_age, reverse=True)


def _put(tx: Tx, session: Session, rows: Sequence[Trigger | Message], own: set[Thread], kind: inbox.Kind) -> None:
    """Put the rows into the inbox as `earlier` events. Images cost tokens at every step, so only the last are shown."""
    rows = sorted(set(rows), key=_age)
    posts = [row for row in rows if isinstance(row, Trigger) and row.files]
    for row in rows:
        elsewhere = optional(other_thread=row.thread not in own)
        event = new_event("earlier", thread=row.thread.name, **elsewhere, sender="nightdesk")
        post = row if isinstance(row, Trigger) and row in posts else None
        if isinstance(row, Trigger):
            event |= inbox.who(row) | {"id": row.ref}
        event["text"] = _text(row)
        if post:
            event |= inbox.files_of(tx, post, images=post is posts[-1])
        elif isinstance(row, Trigger) and row.unfetched:
            event["note"] = "Its files could not be fetched."
        inbox.put(tx, session, kind, event, post)


def _text(row: Trigger | Message) -> str:
    return clip(row.wording if isinstance(row, Trigger) else row.text, TEXT_CHARS)


def _age(row: Trigger | Message) -> tuple[float, int]:
    return row.created_at, row.id
