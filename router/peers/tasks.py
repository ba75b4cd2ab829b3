"""A peer's tasks. Each is a thread, and its state follows from that thread's triggers, sessions and messages."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import func, select

from nightdesk.router.intake import pipeline
from nightdesk.router.intake.incoming import Attachment, Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import OPEN_TASK, File, Link, Message, PeerTask, Session, TaskState, Thread, Trigger
from nightdesk.shared.domain.work import inbox, messages, sessions
from nightdesk.shared.settings.main import Settings

MOST_OPEN = 20  # tasks of one peer
DAILY_MESSAGES, DAILY_BYTES = 2000, 2**30  # that are stored for one peer, which costs it none of its budget

_ENDINGS: dict[str, TaskState] = {"done": "completed", "failed": "failed", "stopped": "canceled"}


class UnknownTaskError(UserError):
    pass


class EndedError(UserError):
    pass


@dataclass(frozen=True)
class Asked:
    """One message from a peer."""

    id: str
    task: str
    context: str
    text: str
    files: Sequence[Attachment]
    hops: int


def find(tx: Tx, peer: str, name: str) -> PeerTask:
    thread = tx.first(Thread, space=spaces.of_peer(peer), source=spaces.A2A, name=name)
    if not (task := tx.get(PeerTask, thread.id) if thread else None):
        raise UnknownTaskError("There is no such task")
    return task


def accept(tx: Tx, peer: str, asked: Asked, settings: Settings) -> str:
    """Store the message, and return its task's id. A message whose id is known changes nothing."""
    context, name = asked.context or f"context-{secrets.token_hex(8)}", asked.task or f"task-{secrets.token_hex(8)}"
    task = find(tx, peer, name) if asked.task else None
    incoming = Incoming(
        source=spaces.A2A,
        space=spaces.of_peer(peer),
        thread=name,
        sender=spaces.peer_sender(peer),
        role="outsider",
        text=asked.text,
        addressed=True,
        key=f"{peer}:{asked.id}",
        room=context,
        files=asked.files,
        address={"peer": peer},
    )
    if known := pipeline.known(tx, incoming):
        return known.thread.name
    others = still_open(tx, peer)  # which also records the ends of tasks whose sessions this one may reopen
    if task and task not in others:
        raise EndedError(f"This task is {task.state}. Send a new one, with the same contextId")
    if task and asked.context not in ("", task.thread.room):
        raise UserError("This task has another contextId")
    if not task and len(others) >= MOST_OPEN:
        raise pipeline.TooFastError(f"You have {MOST_OPEN} open tasks, which is the limit; this one was not stored")
    _check_room(tx, incoming)
    trigger, _ = pipeline.accept(tx, incoming, settings, limit="refuse")
    if task is None:
        task = PeerTask(thread=trigger.thread, space=trigger.space, state="submitted", last_message=0, hops=asked.hops)
        task.changed_at = tx.now
        tx.insert(task)
    task.hops = max(task.hops, asked.hops)
    if trigger.state == "dropped":
        messages.say(tx, trigger.thread, "One of my rules dropped this message, so it was not read.", [trigger])
    update(tx, task)
    return name


def _check_room(tx: Tx, incoming: Incoming) -> None:
    lately = select(Trigger.files).where(Trigger.sender == incoming.sender, Trigger.created_at > tx.now - 24 * 3600)
    sent = tx.scalars(lately).all()
    size = sum(len(file.content) for file in incoming.files)
    if size and (first := min((number for files in sent for number in files), default=None)):
        theirs = (File.space == incoming.space, File.session_id.is_(None), File.id >= first)
        size += tx.scalar(select(func.sum(File.size)).where(*theirs)) or 0
    if len(sent) >= DAILY_MESSAGES or size > DAILY_BYTES:
        limit = f"{DAILY_MESSAGES:,} messages and {DAILY_BYTES // 2**20:,} MiB of files"
        raise pipeline.TooFastError(f"You may send {limit} in 24 hours; this one was not stored")


def still_open(tx: Tx, peer: str) -> list[PeerTask]:
    found = tx.rows(PeerTask, space=spaces.of_peer(peer), state=OPEN_TASK)
    return [task for task in found if update(tx, task).state in OPEN_TASK]


def cancel(tx: Tx, task: PeerTask, by: str) -> None:
    """End the task, and stop the sessions that work for no other."""
    if update(tx, task).state not in OPEN_TASK:
        raise EndedError(f"This task is {task.state} already")
    for session in _sessions(tx, task):
        others = (tx.get(PeerTask, link.thread_id) for link in session.links if link.thread_id != task.thread_id)
        if session.live and not any(other and other.state in OPEN_TASK for other in others):
            sessions.stop(tx, session, by)
    for trigger in tx.rows(Trigger, thread_id=task.thread_id, state="pending"):
        trigger.state, trigger.reason = "ignored", f"stopped by {by}"
    task.state, task.changed_at = "canceled", tx.now


def is_stale(tx: Tx, task: PeerTask) -> bool:
    return _look(tx, task) != (task.state, task.last_message)


def update(tx: Tx, task: PeerTask) -> PeerTask:
    """Record the task's state. A peer is shown only what is recorded, so a task that it saw end never starts again."""
    if (found := _look(tx, task)) != (task.state, task.last_message):
        (task.state, task.last_message), task.changed_at = found, tx.now
    return task


def said(tx: Tx, task: PeerTask) -> list[Message]:
    found = tx.rows(Message, thread_id=task.thread_id, state="sent")
    return [message for message in found if message.id <= task.last_message]


def _look(tx: Tx, task: PeerTask) -> tuple[TaskState, int]:
    if task.state not in OPEN_TASK:
        return task.state, task.last_message
    last = tx.first(Message, thread_id=task.thread_id, state="sent", newest=True)
    return _state(tx, task), last.id if last else 0


def _state(tx: Tx, task: PeerTask) -> TaskState:
    theirs = _sessions(tx, task)
    if tx.first(Trigger, thread_id=task.thread_id, state="pending"):
        return "working" if theirs else "submitted"
    if tx.first(Message, thread_id=task.thread_id, state="pending"):
        return "working"
    if at_work := [session for session in theirs if session.at_work]:
        return "input_required" if any(_asks(tx, session) for session in at_work) else "working"
    request = tx.first(Trigger, thread_id=task.thread_id, kind="message", newest=True)
    if request and request.state == "failed":
        return "failed"
    if theirs:
        return _ENDINGS.get(max(theirs, key=lambda session: session.ended_at or tx.now).state, "completed")
    return "completed" if request and request.state == "answered" else "rejected"


def _sessions(tx: Tx, task: PeerTask) -> list[Session]:
    query = select(Session).join(Link).where(Link.thread_id == task.thread_id, Session.parent_id.is_(None))
    return list(tx.scalars(query))


def _asks(tx: Tx, session: Session) -> bool:
    """Return whether the session has a question, and no answer that it is yet to read."""
    return bool(session.question) and not any(item.kind in ("trigger", "steer") for item in inbox.unread(tx, session))
