"""The home page: what needs you, what is running, what finished, and a chat."""

from sqlalchemy import ColumnElement, select

from nightdesk.router.outbox import views
from nightdesk.router.web import channel_faults
from nightdesk.router.web.dashboard.visit import Values, Visit
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Approval, Message, Session, Thread, Trigger
from nightdesk.shared.domain.work import approvals, sessions
from nightdesk.shared.domain.work.messages import API

_RECENT_SECONDS = 86400
_LISTED = 10
_LIVE = 30
_CHAT = 20


def load(tx: Tx, visit: Visit) -> Values:
    person, since = visit.visitor.person, tx.now - _RECENT_SECONDS
    tasks = select(Session).where(*sessions.TASKS)
    is_live = tasks.where(Session.state.in_(LIVE))
    questions = tx.scalars(is_live.where(Session.question.is_not(None)).order_by(Session.id).limit(_LIVE)).all()
    live = tx.scalars(is_live.where(Session.question.is_(None)).order_by(Session.id.desc()).limit(_LIVE + 1)).all()
    waiting_for = sessions.waits(tx)
    waits = {session: waiting_for(session) for session in live[:_LIVE]}
    ended = tasks.where(Session.ended_at > since).order_by(Session.ended_at.desc()).limit(_LISTED)
    done = tx.scalars(ended.where(Session.state == "done"))
    stopped = tx.scalars(ended.where(Session.state == "stopped", ~Session.speculative))
    pending = select(Approval).where(Approval.state == "pending", Approval.approver.in_((person, approvals.ANY_MEMBER)))
    undelivered = select(Message).where(Message.state == "failed", Message.created_at > since, Message.draft.is_(None))
    channels = {name: channel_faults.shown(tx, name, visit.service.settings) for name in visit.service.channels}
    return {
        "approvals": tx.scalars(pending.order_by(Approval.id).limit(_LIVE)).all(),
        "questions": questions,
        "over_budget": [session for session, awaited in waits.items() if awaited == "budget"],
        "failed": tx.scalars(ended.where(Session.state == "failed", ~Session.speculative)).all(),
        "unhandled": [t for t in _latest(tx, Trigger.state == "failed") if t.addressed and t.created_at > since],
        "undelivered": tx.scalars(undelivered.order_by(Message.id.desc()).limit(_LISTED)).all(),
        "held": sum(trigger.created_at > since for trigger in _latest(tx, Trigger.reason == "outsider")),
        "channels": {name: fault for name, fault in channels.items() if fault},
        "running": [session for session, awaited in waits.items() if awaited != "budget"],
        "more_running": len(live) > _LIVE,
        "finished": sorted([*done, *stopped], key=lambda session: -(session.ended_at or 0))[:_LISTED],
        **_chat(tx, person, private=visit.asked.get("chat") == "private"),
    }


def _latest(tx: Tx, which: ColumnElement[bool]) -> list[Trigger]:
    return list(tx.scalars(select(Trigger).where(which).order_by(Trigger.id.desc()).limit(_LISTED)))


def _chat(tx: Tx, person: str, *, private: bool) -> Values:
    space, name = f"private:{person}" if private else spaces.TEAM, f"chat with {person}"
    thread = tx.scalars(select(Thread).filter_by(space=space, source=API, name=name)).first()
    lines: list[Trigger | Message] = []
    if thread:
        heard = select(Trigger).where(Trigger.thread_id == thread.id, Trigger.kind != "report")
        lines += tx.scalars(heard.order_by(Trigger.id.desc()).limit(_CHAT)).all()[::-1]
        lines += tx.scalars(
            select(Message).filter_by(thread_id=thread.id).order_by(Message.id.desc()).limit(_CHAT)
        ).all()[::-1]
    lines = sorted(lines, key=lambda line: line.created_at)[-_CHAT:]
    files = {line: [views.file(tx, number) for number in line.files] for line in lines}
    return {"chat": files, "chat_space": space, "chat_thread": name, "chat_session": thread and thread.live_session}
