"""The home page: the chat, what needs you, what is running and what finished."""

from sqlalchemy import ColumnElement, select

from nightdesk.router.intake.incoming import MAX_FILES_BYTES, MAX_TEXT_CHARS
from nightdesk.router.web import channel_faults
from nightdesk.router.web.api.triggers import MAX_FILES
from nightdesk.router.web.dashboard.chat import audience, history, progress
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Approval, Link, Message, Session, Thread, Trigger
from nightdesk.shared.domain.standing import sessions as standings
from nightdesk.shared.domain.standing.messages import IS_UNDELIVERED
from nightdesk.shared.domain.standing.triggers import IS_HELD
from nightdesk.shared.domain.work import approvals, sessions
from nightdesk.shared.domain.work.messages import API

_RECENT_SECONDS = 86400
_LISTED = 10
_LIVE = 30
_IN_CHAT = 3  # tasks that are shown under the last line

_TASKS = select(Session).where(*sessions.TASKS)
_IS_LIVE = _TASKS.where(Session.state.in_(LIVE))


def load(tx: Tx, visit: Visit) -> Values:
    since = tx.now - _RECENT_SECONDS
    live = tx.scalars(_IS_LIVE.where(Session.question.is_(None)).order_by(Session.id.desc()).limit(_LIVE + 1)).all()
    standings.read_ahead(tx, live)
    running = [session for session in live[:_LIVE] if standings.of(tx, session).code != "budget"]
    ended = _TASKS.where(Session.ended_at > since).order_by(Session.ended_at.desc()).limit(_LISTED)
    done = tx.scalars(ended.where(Session.state == "done"))
    stopped = tx.scalars(ended.where(Session.state == "stopped", ~Session.speculative))
    chat, chats = audience.chats(tx, visit)
    lines, earlier = history.page(tx, chat.space, visit.asked.get("before"))
    working = _working(tx, chat.space, visit.visitor.person)
    return {
        **_needs(tx, visit, since),
        "over_budget": [session for session in live[:_LIVE] if session not in running],
        "failed": tx.scalars(ended.where(Session.state == "failed", ~Session.speculative, ~Session.dismissed)).all(),
        "running": running,
        "more_running": len(live) > _LIVE,
        "finished": sorted([*done, *stopped], key=lambda session: -(session.ended_at or 0))[:_LISTED],
        "steps": progress.latest_steps(tx, [*running, *working]),
        "chat": chat,
        "chats": chats,
        "lines": lines,
        "earlier": earlier and f"{chat.url}&before={earlier}",
        "is_past": bool(visit.asked.get("before")),
        "working": working[:_IN_CHAT],
        "more_working": len(working) > _IN_CHAT,
        "cookie": visit.chat_cookie,
        "limits": {"chars": MAX_TEXT_CHARS, "files": MAX_FILES, "bytes": MAX_FILES_BYTES},
    }


def _needs(tx: Tx, visit: Visit, since: float) -> Values:
    approvers = visit.visitor.person, approvals.ANY_MEMBER
    pending = select(Approval).where(Approval.state == "pending", Approval.approver.in_(approvers))
    undelivered = select(Message).where(IS_UNDELIVERED, Message.created_at > since)
    channels = {name: channel_faults.shown(tx, name, visit.service.settings) for name in visit.service.channels}
    unhandled = _latest(tx, (Trigger.state == "failed") & Trigger.addressed & ~Trigger.dismissed)
    return {
        "approvals": tx.scalars(pending.order_by(Approval.id).limit(_LIVE)).all(),
        "questions": tx.scalars(_IS_LIVE.where(Session.question.is_not(None)).order_by(Session.id).limit(_LIVE)).all(),
        "unhandled": [trigger for trigger in unhandled if trigger.created_at > since],
        "undelivered": tx.scalars(undelivered.order_by(Message.id.desc()).limit(_LISTED)).all(),
        "held": any(trigger.created_at > since for trigger in _latest(tx, IS_HELD)),
        "channels": {name: fault for name, fault in channels.items() if fault},
    }


def _latest(tx: Tx, which: ColumnElement[bool]) -> list[Trigger]:
    return list(tx.scalars(select(Trigger).where(which).order_by(Trigger.id.desc()).limit(_LISTED)))


def _working(tx: Tx, space: str, person: str) -> list[Session]:
    """Return the tasks at work whose answers will come to this chat, the visitor's own first."""
    asked = select(Link.thread_id).join(Thread).where(Link.session_id == Session.id, Link.asked, Thread.source == API)
    here = _IS_LIVE.where(Session.space == space, ~Session.following, Session.question.is_(None), asked.exists())
    return list(tx.scalars(here.order_by(Session.requester != person, Session.id.desc()).limit(_IN_CHAT + 1)))
