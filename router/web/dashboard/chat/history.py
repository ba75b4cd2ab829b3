"""Reads one page of a space's chat: people's requests and the agent's messages, in the order in which they came."""

import heapq
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fastapi import HTTPException
from sqlalchemy import select, text

from nightdesk.router.intake import chat
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import ASKED_IN_CHAT, SAID_IN_CHAT, File, Message, Session, Thread, Trigger
from nightdesk.shared.domain.work import pulls
from nightdesk.shared.domain.work.messages import API

LINES = 30
_CHARS = 200_000  # a page ends early once it has this many, so that no answer has to be cut
_QUOTES = 3
_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")
_NOW = 10**18 - 1

_ASKED = select(Trigger).where(text(f"triggers.{ASKED_IN_CHAT}"), Trigger.reason.is_distinct_from("outsider"))
_SAID = select(Message).where(text(SAID_IN_CHAT), Message.thread.has(Thread.source != pulls.RELAY))


@dataclass
class Line:
    row: Trigger | Message
    task: Session | None  # that a reply goes to
    session: Session | None  # that it started, went to or came from
    files: list[File]
    cursor: str  # for the page that ends with it
    quotes: list[chat.Repliable] = field(default_factory=list)  # what it answers

    @property
    def takes_replies(self) -> bool:
        return self.task is not None or self.row.thread.source == API

    @property
    def came_to_nothing(self) -> bool:
        """Whether it started a task that has failed or was stopped."""
        return self.row.state == "dispatched" and bool(self.session and self.session.state in ("failed", "stopped"))

    @property
    def place(self) -> str | None:
        """Its thread's name, if someone chose that."""
        name = self.row.thread.name
        return None if name.startswith(f"{chat.ROOM}/") or chat.written_to(name) else name


def latest(tx: Tx, space: str) -> int:
    newest = _SAID.with_only_columns(Message.id).where(Message.space == space).order_by(Message.id.desc())
    return tx.scalar(newest.limit(1)) or 0


def page(tx: Tx, space: str, before: str | None) -> tuple[list[Line], str | None]:
    """Return the lines before a cursor, oldest first, and the cursor for those before them if there are any."""
    if not (cursor := _CURSOR.fullmatch(before or f"{_NOW}-{_NOW}")):
        raise HTTPException(404, "This chat has no such page")
    asked = _ASKED.where(Trigger.space == space, Trigger.id <= int(cursor[1])).order_by(Trigger.id.desc())
    said = _SAID.where(Message.space == space, Message.id <= int(cursor[2])).order_by(Message.id.desc())
    triggers, messages = tx.scalars(asked.limit(LINES + 1)).all(), tx.scalars(said.limit(2 * LINES)).all()
    # A command and its answer have the same time. Here the newest comes first, so on a tie the message does.
    both: list[Sequence[Trigger | Message]] = [messages, triggers]
    rows = list(heapq.merge(*both, key=lambda row: -row.created_at))
    count = size = 0
    while count < min(len(rows), LINES) and size < _CHARS:
        size, count = size + len(rows[count].text), count + 1
    left = [next((row.id for row in rows[count:] if isinstance(row, table)), 0) for table in (Trigger, Message)]
    return _lines(tx, rows[:count][::-1], messages, *left), f"{left[0]}-{left[1]}" if any(left) else None


def _lines(tx: Tx, rows: Sequence[Trigger | Message], near: Sequence[Message], asked: int, said: int) -> list[Line]:
    """Return the rows' lines. `asked` and `said` are the ids of the last trigger and message before them."""
    about = {each.id: each for each in tx.rows(Trigger, id=[*{n for message in near for n in message.triggers}])}
    sessions = {each.id: each for each in tx.rows(Session, id=[*{row.session_id for row in rows if row.session_id}])}
    files = {each.id: each for each in tx.rows(File, id=[number for row in rows for number in row.files])}
    # Given the states too, SQLite would search by their index, through every request that was ever dispatched.
    theirs = tx.rows(Trigger, session_id=[*sessions], addressed=True)
    given = [trigger for trigger in theirs if trigger.state in ("dispatched", "forwarded")]
    copies = _copies(near, about)
    lines = []
    for row in rows:
        if isinstance(row, Message) and row not in copies:
            continue
        asked, said = (row.id, said) if isinstance(row, Trigger) else (asked, max(said, copies[row][-1].id))
        attached = [files[number] for number in row.files if number in files]
        line = Line(row, chat.task_of(tx, row), sessions.get(row.session_id or 0), attached, f"{asked}-{said}")
        lines.append(line)
        if isinstance(row, Trigger):
            line.quotes = _replied_to(tx, row)
        else:
            answered = {each for copy in copies[row] for each in _answered(tx, copy, about, given)}
            line.quotes = [*sorted(answered, key=lambda trigger: trigger.id)[:_QUOTES]]
    return lines


def _copies(messages: Sequence[Message], about: dict[int, Trigger]) -> dict[Message, list[Message]]:
    """Group the copies of a report or notice under the first. Each thread that asked gets one, and here they meet."""
    groups: dict[object, list[Message]] = {}
    for message in reversed(messages):
        reports = [about[n] for n in message.triggers if n in about and about[n].is_report]
        same = message.session_id, message.text, tuple(message.files), (reports[-1] if reports else message).created_at
        is_copy = message.session_id and all(each.thread is not message.thread for each in groups.get(same, ()))
        groups.setdefault(same if is_copy else message, []).append(message)
    return {group[0]: group for group in groups.values()}


def _answered(tx: Tx, message: Message, about: dict[int, Trigger], given: Sequence[Trigger]) -> list[Trigger]:
    """Return the requests that a message answers. For a task's, those are its first in the thread and its last."""
    named = [about[number] for number in message.triggers if number in about]
    if direct := [trigger for trigger in named if not trigger.is_report]:
        return direct
    if not (session := tx.get(Session, message.session_id) if message.session_id else None):
        return []
    until = (named[-1] if named else message).created_at
    own = [t for t in given if t.session is session and t.thread is message.thread and t.created_at <= until]
    if any(trigger.state == "dispatched" for trigger in own):
        return [own[0], own[-1]]
    # It may have been overheard, or have started a second task, which is the one that it names.
    earlier = select(Trigger).where(Trigger.thread_id == message.thread_id, Trigger.created_at <= session.created_at)
    cause = earlier.where(Trigger.state == "dispatched", Trigger.kind != "report").order_by(Trigger.id.desc())
    return [*tx.scalars(cause.limit(1)), *own[-1:]]


def _replied_to(tx: Tx, trigger: Trigger) -> list[chat.Repliable]:
    ref = trigger.reply_to or chat.written_to(trigger.thread.name)
    return [parent] if ref and (parent := chat.find(tx, ref)) and parent.space == trigger.space else []
