"""The flat chat of the dashboard and `nightdesk chat`: a new message is for the Router, and only a reply for a task."""

import re
import secrets
from dataclasses import replace

from sqlalchemy import select

from nightdesk.router.intake import commands, pipeline, threads
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Link, Message, Session, Thread, Trigger
from nightdesk.shared.domain.work.messages import API
from nightdesk.shared.settings.main import Settings

ROOM = "chat"  # the one that everybody in a space shares
_NAME_CHARS = 190  # which leaves room for a thread's own part

Repliable = Message | Trigger | Session


def accept(
    tx: Tx, incoming: Incoming, reply_to: str | None, settings: Settings, limit: pipeline.Limit | None
) -> tuple[Trigger, bool]:
    """Store a message of the conversation that `incoming.thread` names, in the thread where it belongs."""
    if known := pipeline.known(tx, incoming):
        return known, True
    incoming = replace(incoming, room=incoming.thread)
    command = _bare_command(incoming.text)
    if reply_to:
        thread, task = _for_reply(tx, incoming, reply_to)
    else:
        thread, task = (command and _under_way(tx, incoming, command)) or (_for_new(tx, incoming), None)
    if command and task:  # or it would reach every task that the thread's request started
        incoming = replace(incoming, text=f"/{command} {task.ref}")
    trigger, _ = pipeline.accept(tx, replace(incoming, thread=thread.name), settings, limit=limit)
    trigger.reply_to = reply_to
    return trigger, False


def find(tx: Tx, ref: str) -> Repliable | None:
    return tx.find(Message, ref) or tx.find(Trigger, ref) or tx.find(Session, ref)


def task_of(tx: Tx, row: Repliable) -> Session | None:
    """Return the task that a reply to this is for. One in another space is none: its readers are not the reply's."""
    if isinstance(row, Session):
        return row.root
    session = tx.get(Session, row.session_id) if row.session_id else row.thread.live_session
    if session and not row.session_id and row.created_at < session.created_at:  # it was said of something else
        return None
    return session.root if session and session.space == row.space else None


def thread_name(session: Session) -> str:
    """Return the name of the thread in which people write to this session alone."""
    return f"session {session.ref}"


def written_to(name: str) -> str | None:
    """Return the id of the session that a thread of this name was made for, if it was. Another may hold it by now."""
    match = re.fullmatch("session (s[0-9]+)", name)
    return match[1] if match else None


def _for_reply(tx: Tx, incoming: Incoming, ref: str) -> tuple[Thread, Session | None]:
    parent = find(tx, ref)
    if parent is None or parent.space != incoming.space:
        raise UserError(f"There is no message or task {headline(ref, 40)} in this chat to reply to.")
    task = task_of(tx, parent)
    own = [link.thread for link in parent.root.links if link.asked] if isinstance(parent, Session) else [parent.thread]
    for thread in own:
        if thread.source == API and (thread.session is task if task else not thread.live_session):
            return thread, task
    if task is None:  # nobody can write where it was said, such as at home, or a task has that thread by now
        return _unused(tx, incoming), None
    # One request can start several tasks, and its thread forwards to only one of them.
    named = replace(incoming, thread=thread_name(task), room=None)
    thread = _named(tx, named) or threads.create(tx, named)
    thread.session = task
    return thread, task


def _bare_command(text: str) -> str | None:
    """Return `stop` or `resume`, if the text is that command and names no session."""
    command = commands.COMMAND.fullmatch(text)
    return name if command and not command[2] and (name := command[1].lower()) in ("stop", "resume") else None


def _under_way(tx: Tx, incoming: Incoming, command: str) -> tuple[Thread, Session | None] | None:
    """Return the only task or undecided request of the conversation. In the shared room, only the sender's count."""
    here = (Thread.space == incoming.space) & (Thread.source == API)
    here &= (Thread.room == incoming.room) | (Thread.name == incoming.room)
    live = select(Link).join(Link.thread).join(Session, Session.id == Link.session_id).where(Session.state.in_(LIVE))
    if incoming.room == ROOM:
        live = live.where(Session.requester == incoming.sender)
    tasks = {link.session_id: link.thread for link in tx.scalars(live.where(here).order_by(Link.thread_id))}
    asked = select(Trigger).join(Trigger.thread).where(here, Trigger.state == "pending", Trigger.addressed)
    undecided = {each.thread for each in tx.scalars(asked.where(Trigger.sender == incoming.sender))}
    if len(tasks) + len(undecided) > 1:
        example = f", or name one, as in /{command} {Session.ref_of(max(tasks))}" if tasks else ""
        raise UserError(f"Several requests are under way. Reply to one with /{command}{example}.")
    busy = [(thread, tx.get(Session, number)) for number, thread in tasks.items()]
    return next(iter(busy + [(thread, None) for thread in undecided]), None)


def _for_new(tx: Tx, incoming: Incoming) -> Thread:
    """Return a thread that forwards to no task. A named conversation stays in its own thread while that is free."""
    if incoming.room == ROOM or written_to(incoming.thread):
        return _unused(tx, incoming)
    thread = _named(tx, incoming) or threads.create(tx, incoming)
    thread.room = thread.room or incoming.room  # `say` makes one without, and its talk is context for the others
    is_taken = thread.live_session or tx.first(Trigger, thread_id=thread.id, state="pending")
    return _unused(tx, incoming) if is_taken else thread


def _unused(tx: Tx, incoming: Incoming) -> Thread:
    while True:
        new = replace(incoming, thread=f"{incoming.thread[:_NAME_CHARS]}/{secrets.token_hex(3)}")
        if not _named(tx, new):
            return threads.create(tx, new)


def _named(tx: Tx, incoming: Incoming) -> Thread | None:
    return tx.first(Thread, space=incoming.space, source=API, name=incoming.thread)
