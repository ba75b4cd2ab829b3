"""Gives a session the messages and files from before its request, so that "fix that" and "look at that" work."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from sqlalchemy import ColumnElement, Integer, Select, Text, bindparam, cast, or_, select

from nightdesk.shared.base.text import clip, new_event, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Lookup, Rows
from nightdesk.shared.db.schema import File, InboxItem, Message, Session, Thread, Trigger
from nightdesk.shared.domain.work import inbox

NOT_FOR_US = ("bot_chatter", "not_mentioned", "history")  # talk that is often the "that"
TEXT_CHARS = 4000  # of one message
_MESSAGES = 20
_CHARS = 12_000
_WITH_FILES = 10  # messages

_HAS_FILES = cast(Trigger.files, Text) != "[]"
_UNFETCHED = cast(Trigger.unfetched, Text).like("{%")
# A dropped edit is read through its message, unless it is all that we have of that.
_OVERHEARD = or_(*(Trigger.reason == reason for reason in ("edit", *NOT_FOR_US)))
_SHOWN = (Trigger.state != "dropped") | (_OVERHEARD & ((Trigger.kind != "edit") | Trigger.edit_of.is_(None)))
_TALK = _SHOWN & (Trigger.kind != "report") & Trigger.withheld.is_(None)  # without what no prompt may hold
_HEARD = select(Trigger.id).join(Thread).where(_TALK, Trigger.id < bindparam("before")).order_by(Trigger.id.desc())
_SAID = (
    select(Message.id)
    .join(Thread)
    .where(~Message.quotes_outsider, ~Message.quotes_withheld)
    .order_by(Message.id.desc())
)
_THREAD, _ROOM = (
    Thread.id == bindparam("thread"),
    (Thread.space == bindparam("space")) & (Thread.room == bindparam("room")),
)
_IN_THREAD, _IN_ROOM = (
    [query.where(where).limit(bindparam("most", type_=Integer)) for query in queries]
    # Of a room only the latest messages bring their files, so the rest of it is not searched for any.
    for where, queries in ((_THREAD, (_HEARD, _SAID, _HEARD.where(_HAS_FILES))), (_ROOM, (_HEARD, _SAID)))
)


class Talk(NamedTuple):
    """What was last said before some triggers, newest first: in their threads, or in their rooms if those are new."""

    said: list[Trigger | Message]
    with_files: list[Trigger]


def before_each(tx: Tx, requests: Sequence[Sequence[Trigger]]) -> list[Talk]:
    """Return the talk before each request's triggers. Many requests take no more round trips than one."""
    found = _ids(tx, requests, in_rooms=False)
    new = [place for place, (heard, said, _) in enumerate(found) if not (heard or said)]
    for place, (heard, said, _) in zip(new, _ids(tx, [requests[n] for n in new], in_rooms=True), strict=True):
        found[place] = [heard, said, heard[:_MESSAGES]]
    triggers = {row.id: row for row in tx.rows(Trigger, id=[*{n for ids in found for n in (*ids[0], *ids[2])}])}
    messages = {row.id: row for row in tx.rows(Message, id=[*{n for ids in found for n in ids[1]}])}
    tx.expect(Rows(File, id=[file for row in chain(triggers.values(), *requests) for file in row.files]))
    return [
        Talk(
            sorted(filter(None, [*map(triggers.get, heard), *map(messages.get, said)]), key=_age, reverse=True),
            [row for row in map(triggers.get, posts) if row and row.files][:_WITH_FILES],
        )
        for heard, said, posts in found
    ]


def _ids(tx: Tx, requests: Sequence[Sequence[Trigger]], *, in_rooms: bool) -> list[list[list[int]]]:
    """Return, for each request, the ids of the latest triggers, of our own messages, and of the triggers with files."""
    asked: list[tuple[int, int, Lookup]] = []
    for place, triggers in enumerate(requests):
        values = {"before": max(trigger.id for trigger in triggers), "most": _MESSAGES + len(triggers)}
        for thread in {
            t.thread.room if in_rooms else t.thread: t.thread for t in triggers if t.thread.room or not in_rooms
        }.values():
            where = {"thread": thread.id, "space": thread.space, "room": thread.room}
            queries = enumerate(_IN_ROOM if in_rooms else _IN_THREAD)
            asked += [(place, sort, Lookup(query, **values, **where)) for sort, query in queries]
    found = [[set[int]() for _ in _IN_THREAD] for _ in requests]
    for (place, sort, _), records in zip(asked, tx.lookups([query for *_, query in asked]), strict=True):
        found[place][sort] |= {number for (number,) in records}
    for (heard, _, posts), triggers in zip(found, requests, strict=True):
        heard -= (own := {trigger.id for trigger in triggers})
        posts -= own
    return [
        [sorted(ids, reverse=True)[: _MESSAGES + 1] for ids in each] for each in found
    ]  # one more shows that there are more


def give(tx: Tx, session: Session, triggers: Sequence[Trigger], quoted: Sequence[Trigger], talk: Talk | None) -> None:
    """Put into a new session's inbox the talk before its triggers."""
    rows, with_files = talk or before_each(tx, [triggers])[0]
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
    _put(tx, session, [*chosen, *with_files], {trigger.thread for trigger in triggers}, "task")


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
    """Return a query for the messages before these triggers."""
    query = select(Trigger).join(Thread).where(_TALK)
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
