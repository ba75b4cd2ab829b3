"""Sessions that another agent carries out in place of a Worker. Their inbox holds what is to be sent to it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import optional, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Delegation, File, PeerTask, Session, Thread
from nightdesk.shared.domain.work import approvals, inbox, messages
from nightdesk.shared.turns import marks, owners

MAX_HOPS = 3  # agents that may pass one piece of work on


@dataclass(frozen=True)
class Letter:
    """A message that waits to be sent to the agent."""

    item: int  # its place in the inbox
    text: str
    files: list[int]
    approval: str | None


def of(tx: Tx, session: Session) -> Delegation:
    found = tx.get(Delegation, session.id)
    return found or tx.insert(Delegation(session_id=session.id, space=session.space, since=tx.now))


def hops(tx: Tx, threads: Sequence[Thread]) -> int:
    """Return how many agents passed on the work in these threads before it came to us."""
    return max((task.hops for task in tx.rows(PeerTask, thread_id=[thread.id for thread in threads])), default=0)


def write(
    tx: Tx, session: Session, text: str, files: Sequence[int], approver: str | None, here: Thread
) -> Approval | None:
    """Queue a letter. With an `approver`, it waits until they have seen its exact text and its files."""
    approval = _ask(tx, session, text, files, approver, here) if approver else None
    letter = {**steer_event("router", text), "to": session.agent}
    inbox.put(tx, session, "steer", letter | optional(files=list(files), approval=approval and approval.ref))
    mark(tx, session)
    return approval


def _ask(tx: Tx, session: Session, text: str, files: Sequence[int], approver: str, here: Thread) -> Approval:
    attached = f", with the {len(files)} attached" if files else ""
    summary = f"send this to the agent {session.agent}, which is outside the team{attached}"
    approval = Approval(kind="share", summary=summary, text=text)
    with tx.everywhere():  # a peer's work is approved at home
        here = messages.home(tx) if spaces.is_public(session.space) else here
        return approvals.ask(tx, approval, here, approver, session, files)


def waiting(tx: Tx, session: Session) -> list[Letter]:
    """Return the letters in order. All else in the inbox was written for a Worker, and is marked as read."""
    letters = []
    for item in inbox.unread(tx, session):
        line = json.loads(item.line)
        item.unread = item.kind == "steer" and line.get("to") == session.agent
        if item.unread:
            letters.append(Letter(item.id, line["text"], line.get("files", []), line.get("approval")))
    return letters


def verdict(tx: Tx, letter: Letter) -> str:
    with tx.everywhere():
        approval = tx.find(Approval, letter.approval) if letter.approval else None
    return approval.state if approval else "cancelled" if letter.approval else "approved"


def mark(tx: Tx, session: Session) -> None:
    """Record whether a live session's time is now the agent's, or is spent waiting for a person."""
    letters = waiting(tx, session)
    first = verdict(tx, letters[0]) if letters else None
    is_theirs = first == "approved" or (of(tx, session).task and not session.question)
    doing: marks.Doing = "approval" if first == "pending" else "answer" if session.question else "agent"
    marks.begin(tx, owners.DELEGATION.of(tx, session), "agent" if is_theirs else doing)


def size_of(tx: Tx, files: Sequence[int]) -> int:
    return sum(tx.get_one(File, number).size for number in files)
