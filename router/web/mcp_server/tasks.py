"""A task as an editor's agent sees it: a request or a session, with all that has come of it."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field
from sqlalchemy import select

from nightdesk.router.intake import chat
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Link, Message, Session, Trigger
from nightdesk.shared.domain.standing import rows as standings

State = Literal["working", "waiting", "done", "failed", "stopped"]

_MOST_MESSAGES, _MOST_SESSIONS, _MOST_LISTED = 10, 5, 20
_MOST_CHARS = 20_000  # of one message


class Work(BaseModel):
    session: str
    brief: str
    standing: str


class Task(BaseModel):
    task: str = Field(description="Give this to status, steer or stop")
    state: State = Field(description="`waiting` if it is held up, such as by a question, an approval or a review")
    detail: str = Field(description="What holds it up, or why it failed")
    messages: list[str] = Field(description="The latest that Nightdesk has said about it, oldest first")
    sessions: list[Work]


def find(tx: Tx, ref: str) -> Trigger | Session:
    if not isinstance(row := chat.find(tx, ref), Trigger | Session):
        raise UserError(f"There is no task {headline(ref, 40)} that you can see. `status` with no task lists yours.")
    return row


def view(tx: Tx, ref: str) -> Task:
    row = find(tx, ref)
    threads = [row.thread_id] if isinstance(row, Trigger) else [link.thread_id for link in row.root.links]
    asked = select(Trigger).where(Trigger.thread_id.in_(threads), Trigger.created_at >= row.created_at)
    pending = tx.scalars(asked.where(Trigger.state == "pending").limit(1)).all()
    sessions = [row] if isinstance(row, Session) else _sessions_of(tx, row)
    # What is under way says how it stands. If nothing is, the last to end does.
    under_way: Sequence[Trigger | Session] = [*pending, *(each for each in sessions if each.live)]
    current = [standings.of(tx, each) for each in under_way or sessions[-1:] or [row]]
    standing = next((each for each in current if each.tone == "running"), current[0])
    said = select(Message).where(Message.thread_id.in_(threads), Message.created_at >= row.created_at)
    said = said.where(~Message.quotes_outsider, ~Message.quotes_withheld)  # which no model may read
    latest = tx.scalars(said.order_by(Message.id.desc()).limit(_MOST_MESSAGES)).all()
    return Task(
        task=row.ref,
        state="working" if standing.tone == "running" else standing.tone,
        detail=standing.detail if standing.tone in ("waiting", "failed") else "",
        messages=[_text(tx, message) for message in reversed(latest)],
        sessions=[_work(tx, session) for session in sessions],
    )


def of_person(tx: Tx, name: str) -> list[Work]:
    """Return the person's sessions that are under way, and then those that ended last."""
    own = select(Session).where(Session.requester == name, Session.parent_id.is_(None)).order_by(Session.id.desc())
    found = tx.scalars(own.where(Session.ended_at.is_(None)).limit(_MOST_LISTED)).all()
    ended = tx.scalars(own.where(Session.ended_at.is_not(None)).limit(_MOST_SESSIONS)).all()
    return [_work(tx, session) for session in (*found, *ended)]


def _sessions_of(tx: Tx, trigger: Trigger) -> list[Session]:
    linked = select(Session).where(Session.id.in_(select(Link.session_id).filter_by(thread_id=trigger.thread_id)))
    since = linked.where(Session.ended_at.is_(None) | (Session.ended_at >= trigger.created_at))
    return list(reversed(tx.scalars(since.order_by(Session.id.desc()).limit(_MOST_SESSIONS)).all()))


def _work(tx: Tx, session: Session) -> Work:
    return Work(session=session.ref, brief=headline(session.brief, 200), standing=standings.of(tx, session).label)


def _text(tx: Tx, message: Message) -> str:
    files = [f"Attached {file.name}: `nightdesk download {file.ref}`" for file in tx.rows(File, id=message.files)]
    return "\n".join([clip(message.text, _MOST_CHARS), *files])
