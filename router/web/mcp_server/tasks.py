"""A task as an editor's agent sees it: a request or a session, with its follow-ups and all that came of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field
from sqlalchemy import or_, select

from nightdesk.router.intake import chat
from nightdesk.router.search.originals import SAID
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clip, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Link, Message, Pull, Session, Thread, Trigger
from nightdesk.shared.domain.standing import rows as standings
from nightdesk.shared.domain.standing.base import Standing
from nightdesk.shared.domain.standing.triggers import said_about
from nightdesk.shared.domain.work.messages import API

State = Literal["working", "waiting", "done", "failed", "stopped"]

THREAD = "mcp-"  # begins the name of a thread that was made for one task
_MOST_MESSAGES, _MOST_SESSIONS, _MOST_LISTED = 10, 5, 20
_MOST_CHARS = 20_000  # of one message


class Work(BaseModel):
    session: str
    brief: str
    standing: str


class Task(BaseModel):
    task: str = Field(description="Give this to status, steer or stop")
    state: State = Field(description="`waiting` if it is held up, such as by a question, an approval or a review")
    detail: str = Field(description="What holds it up, or why it ended with no answer")
    messages: list[str] = Field(description="The latest that Nightdesk has said about it, oldest first")
    pull_requests: list[str]
    sessions: list[Work]


class Request(BaseModel):
    task: str
    text: str
    standing: str


class Tasks(BaseModel):
    requests: list[Request] = Field(description="Received, and not yet taken up")
    sessions: list[Work]


@dataclass(frozen=True)
class Parts:
    row: Trigger | Session
    requests: list[Trigger]  # oldest first, like the sessions
    sessions: list[Session]

    @property
    def live(self) -> list[Session]:
        return [session for session in self.sessions if session.live]

    @property
    def latest(self) -> Trigger | Session:
        """What a follow-up is for. An earlier follow-up may have started another session than the first."""
        asking = [session for session in self.live if session.question]
        return (asking or self.live or self.sessions)[-1] if self.sessions else self.row


def parts(tx: Tx, ref: str, person: str) -> Parts:
    if not isinstance(row := chat.find(tx, ref), Trigger | Session):
        raise UserError(f"There is no task {headline(ref, 40)} that you can see. `status` with no task lists yours.")
    since = select(Trigger).where(Trigger.sender == person, Trigger.created_at >= row.created_at)
    replies = since.where(Trigger.reply_to == row.ref, Trigger.reason.is_distinct_from("command"))
    requests = [*tx.scalars(replies.order_by(Trigger.id.desc()).limit(_MOST_MESSAGES))][::-1]
    requests = [row, *requests] if isinstance(row, Trigger) else requests
    found = {session for request in requests for session in _sessions_of(tx, request)}
    found |= {row} if isinstance(row, Session) else set()
    return Parts(row, requests, sorted(found, key=lambda session: session.id))


def view(tx: Tx, ref: str, person: str) -> Task:
    task = parts(tx, ref, person)
    standing = _standing(tx, task)
    return Task(
        task=task.row.ref,
        state="working" if standing.tone == "running" else standing.tone,
        detail="" if standing.tone in ("running", "done") else standing.detail,
        messages=_said(tx, task),
        pull_requests=[pull.url for pull in tx.rows(Pull, session_id=[each.id for each in task.sessions]) if pull.url],
        sessions=[_work(tx, session) for session in task.sessions[-_MOST_LISTED:]],
    )


def of_person(tx: Tx, name: str) -> Tasks:
    """Return what is under way for the person, and then their sessions that ended last."""
    asked = tx.rows(Trigger, state="pending", sender=name, role="member", addressed=True, limit=_MOST_LISTED)
    requests = [
        Request(task=each.ref, text=headline(each.text, 200), standing=standings.of(tx, each).label)
        for each in asked
        if each.is_members_own and not each.withheld
    ]
    own = select(Session).where(Session.requester == name, Session.parent_id.is_(None))
    found = tx.scalars(own.where(Session.ended_at.is_(None)).order_by(Session.id.desc()).limit(_MOST_LISTED)).all()
    ended = own.where(Session.ended_at.is_not(None)).order_by(Session.ended_at.desc()).limit(_MOST_SESSIONS)
    return Tasks(requests=requests, sessions=[_work(tx, session) for session in (*found, *tx.scalars(ended))])


def _is_own(thread: Thread) -> bool:
    """All that happens in such a thread is the task's. Any other may go on to other matters."""
    return thread.source == API and thread.name.startswith(THREAD)


def _sessions_of(tx: Tx, request: Trigger) -> Sequence[Session]:
    if not _is_own(request.thread):
        return [request.session] if request.session else []
    linked = select(Session).where(Session.id.in_(select(Link.session_id).filter_by(thread_id=request.thread_id)))
    return tx.scalars(linked.where(Session.ended_at.is_(None) | (Session.ended_at >= request.created_at))).all()


def _standing(tx: Tx, task: Parts) -> Standing:
    """What is under way says how it stands. If nothing is, the last to end does."""
    own = or_(
        Trigger.thread_id.in_([request.thread_id for request in task.requests if _is_own(request.thread)]),
        Trigger.id.in_([request.id for request in task.requests]),
        Trigger.session_id.in_([session.id for session in task.sessions]),  # a report that is yet to be passed on
    )
    under_way: list[Trigger | Session] = [*tx.scalars(select(Trigger).where(Trigger.state == "pending", own).limit(1))]
    if current := [standings.of(tx, each) for each in (*under_way, *task.live)]:
        return next((each for each in current if each.tone == "running"), current[0])
    ends: dict[Trigger | Session, float] = {each: each.created_at for each in task.requests if not each.session}
    ends |= {session: session.ended_at or 0 for session in task.sessions}
    return standings.of(tx, max(ends, key=ends.__getitem__, default=task.row))


def _said(tx: Tx, task: Parts) -> list[str]:
    places = [link.thread_id for session in task.sessions for link in session.root.links if not link.pull]
    own = Message.thread_id.in_(places) & Message.session_id.in_([session.id for session in task.sessions])
    own |= Message.id.in_([message.id for request in task.requests for message in said_about(tx, request)])
    own |= Message.thread_id.in_([request.thread_id for request in task.requests if _is_own(request.thread)])
    said = select(Message).where(own, SAID, Message.created_at >= task.row.created_at).order_by(Message.id.desc())
    latest = tx.scalars(said.limit(_MOST_MESSAGES)).all()[::-1]
    first_in: dict[str, int] = {}  # a session tells each thread that asked
    once = [message for message in latest if first_in.setdefault(message.text, message.thread_id) == message.thread_id]
    return [_text(tx, message) for message in once]


def _work(tx: Tx, session: Session) -> Work:
    return Work(session=session.ref, brief=headline(session.brief, 200), standing=standings.of(tx, session).label)


def _text(tx: Tx, message: Message) -> str:
    files = [f"Attached {file.name}: `nightdesk download {file.ref}`" for file in tx.rows(File, id=message.files)]
    return "\n".join([clip(message.text, _MOST_CHARS), *files])
