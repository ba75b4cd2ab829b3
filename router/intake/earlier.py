"""Gives a session the messages and files from before its request, so that "fix that" and "look at that" work."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from sqlalchemy import Integer, Select, Text, bindparam, cast, or_, select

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
_LAST_ID = 2**62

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
_MOST = bindparam("most", type_=Integer)
_IN_THREAD = {
    name: query.where(Thread.id == bindparam("thread")).limit(_MOST)
    for name, query in (("heard", _HEARD), ("said", _SAID), ("posts", _HEARD.where(_HAS_FILES | _UNFETCHED)))
}
_IN_ROOM = {
    name: query.where(Thread.space == bindparam("space"), Thread.room == bindparam("room")).limit(_MOST)
    for name, query in (("heard", _HEARD), ("said", _SAID))
}

_Ask = tuple[str, Select[int], Mapping[str, object]]  # a field of `_Ids`, its query, and where that looks


class Talk(NamedTuple):
    """What was last said before some triggers, newest first: in their threads, or in their rooms if those are new."""

    said: list[Trigger | Message]
    posts: list[Trigger]  # those with files, fetched or not


class _Place(NamedTuple):
    """Where to look for talk: before the `own` triggers, or with none, up to now."""

    threads: set[int]
    rooms: set[tuple[str, str]]  # each with its space first
    own: set[int]

    @classmethod
    def of(cls, triggers: Sequence[Trigger]) -> "_Place":
        rooms = {(t.thread.space, t.thread.room) for t in triggers if t.thread.room}
        return cls({t.thread.id for t in triggers}, rooms, {t.id for t in triggers})


class _Ids(NamedTuple):
    """The latest triggers, messages of our own, and triggers with files, each newest first."""

    heard: list[int]
    said: list[int]
    posts: list[int]


def before_each(tx: Tx, requests: Sequence[Sequence[Trigger]]) -> list[Talk]:
    """Return the talk before each request's triggers. Many requests take no more round trips than one."""
    found = _talk(tx, [_Place.of(triggers) for triggers in requests])
    triggers = chain(*requests, *(talk.posts for talk in found))
    tx.expect(Rows(File, id=[*{file for trigger in triggers for file in trigger.files}]))
    return found


def give(tx: Tx, session: Session, triggers: Sequence[Trigger], quoted: Sequence[Trigger], talk: Talk | None) -> None:
    """Put into a new session's inbox the talk before its triggers."""
    rows, posts = talk or before_each(tx, [triggers])[0]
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
    with_files = [post for post in posts if post.files][:_WITH_FILES]
    _put(tx, session, [*chosen, *with_files], {trigger.thread for trigger in triggers}, "task")


def give_files(tx: Tx, session: Session, triggers: Sequence[Trigger]) -> None:
    """Give a steered session the files that it lacks from these threads, or from their rooms since it began."""
    if not triggers:
        return
    (talk,), threads = before_each(tx, [triggers]), {trigger.thread for trigger in triggers}
    posts = [
        post for post in talk.posts if post.files and (post.thread in threads or post.created_at >= session.created_at)
    ]
    given = {
        item.trigger_id for item in tx.rows(InboxItem, session_id=session.id, trigger_id=[post.id for post in posts])
    }
    _put(tx, session, [post for post in posts if post.id not in given][:_WITH_FILES], threads, "steer")


def unfetched(tx: Tx, thread: Thread | None, space: str, room: str | None) -> list[Trigger]:
    """Return the messages, newest first, with unfetched files that a request in this thread would bring along."""
    (talk,) = _talk(tx, [_Place({thread.id} if thread else set(), {(space, room)} if room else set(), set())])
    return [post for post in talk.posts[:_WITH_FILES] if post.unfetched]


def _talk(tx: Tx, places: Sequence[_Place]) -> list[Talk]:
    found = _ids(tx, places, _in_threads)
    new = [number for number, ids in enumerate(found) if not (ids.heard or ids.said)]
    for number, ids in zip(new, _ids(tx, [places[number] for number in new], _in_rooms), strict=True):
        # A thread is one subject from its start, but a room is not, so only its latest messages bring their files.
        found[number] = ids._replace(posts=ids.heard[:_MESSAGES])
    triggers = {row.id: row for row in tx.rows(Trigger, id=[*{n for ids in found for n in (*ids.heard, *ids.posts)}])}
    messages = {row.id: row for row in tx.rows(Message, id=[*{n for ids in found for n in ids.said}])}
    return [
        Talk(
            sorted(filter(None, [*map(triggers.get, ids.heard), *map(messages.get, ids.said)]), key=_age, reverse=True),
            [row for row in map(triggers.get, ids.posts) if row and (row.files or row.unfetched)],
        )
        for ids in found
    ]


def _in_threads(place: _Place) -> list[_Ask]:
    return [(name, query, {"thread": thread}) for thread in place.threads for name, query in _IN_THREAD.items()]


def _in_rooms(place: _Place) -> list[_Ask]:
    rooms = [{"space": space, "room": room} for space, room in place.rooms]
    return [(name, query, where) for where in rooms for name, query in _IN_ROOM.items()]


def _ids(tx: Tx, places: Sequence[_Place], asks: Callable[[_Place], list[_Ask]]) -> list[_Ids]:
    """Run all the places' queries in one round trip. Each list has one id too many, if there are more to be had."""
    found = [{name: set[int]() for name in _Ids._fields} for _ in places]
    asked = [
        (ids[name], Lookup(query, before=max(place.own, default=_LAST_ID), most=_MESSAGES + len(place.own), **where))
        for place, ids in zip(places, found, strict=True)
        for name, query, where in asks(place)
    ]
    for (ids, _), records in zip(asked, tx.lookups([lookup for _, lookup in asked]), strict=True):
        ids.update(number for (number,) in records)
    return [
        _Ids(_latest(each["heard"] - place.own), _latest(each["said"]), _latest(each["posts"] - place.own))
        for place, each in zip(places, found, strict=True)
    ]


def _latest(ids: set[int]) -> list[int]:
    return sorted(ids, reverse=True)[: _MESSAGES + 1]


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
