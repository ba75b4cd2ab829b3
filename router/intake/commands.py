"""Slash commands such as /stop. Code answers them, so they work when no model does, and no model can give one."""

import re
from collections.abc import Callable

from sqlalchemy import select

from nightdesk.router.intake import release
from nightdesk.router.intake.incoming import Incoming
from nightdesk.shared.base import spaces
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Approval, Link, Session, Thread, Trigger
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.standing import sessions as standings
from nightdesk.shared.domain.team import schedules
from nightdesk.shared.domain.work import approvals, halt, messages, pulls, sessions
from nightdesk.shared.turns import halt_state

COMMAND = re.compile(
    r"\s*/(status|halt|stop|resume|approve|deny|release|cancel)(?:\s+(a[0-9]+\s+(?:once|always)|\S+))?\s*",
    re.IGNORECASE,
)
# Commands that name an id, and so are unambiguous without a slash.
WITH_ID = r"(?:approve a[0-9]+(?: always)?|(?:deny a|release t|cancel r|(?:stop|resume) s)[0-9]+)"
_LISTED = 20
_EXAMPLES = {"release": "t41", "cancel": "r3"}

Accept = Callable[[Incoming], tuple[Trigger, bool]]


def answer(tx: Tx, trigger: Trigger, accept: Accept) -> bool:
    """Carry out the trigger if it is a command for the agent, and return whether it was."""
    if not (command := COMMAND.fullmatch(trigger.text)) or trigger.role == "bot" or spaces.is_peer(trigger.sender):
        return False
    name, ref = command[1].lower(), command[2] and command[2].lower()
    if not (trigger.addressed or trigger.thread.live_session or name in ("approve", "deny", "release")):
        return False
    trigger.state, trigger.reason = "answered", "command"
    try:
        text = _run(tx, trigger, name, ref, accept)
    except UserError as error:
        text = str(error)
    message = messages.say(tx, trigger.thread, text, [trigger])
    if name in ("approve", "deny") and not spaces.is_public(trigger.space):
        message.draft = "approved"  # it quotes nothing, and where guests read, each approval would ask for another
    return True


def _run(tx: Tx, trigger: Trigger, name: str, ref: str | None, accept: Accept) -> str:
    session = trigger.thread.live_session
    if session and pulls.on_thread(session, trigger.thread) and name not in ("halt", "release"):
        return _on_pull(tx, trigger, session, name, ref)
    if name == "status":
        return _status(tx, trigger)
    if name == "stop":
        return _stop(tx, trigger, ref)
    if trigger.role != "member":
        return f"Only a member of the team can use /{name}."
    if name == "halt":
        halt.halt(tx, trigger.sender)
        return "Halted: no model is called and no command runs until the operator runs `nightdesk resume`."
    if name == "resume":
        resumed = [each.ref for each in _named(tx, trigger, ref) if sessions.extend_budget(tx, each, trigger.sender)]
        return f"Resumed {', '.join(resumed)}." if resumed else "No session here is waiting at its own budget."
    if not ref:
        return f"Say which, as in /{name} {_EXAMPLES.get(name, 'a3')}."
    if name == "cancel":
        return schedules.cancel(tx, ref, trigger.space, trigger.sender)
    if name == "release":
        _, again = accept(release.as_request(tx, ref, trigger.sender, trigger.thread))
        return f"{ref} has been released already." if again else f"Released {ref}."
    return _decide(tx, trigger, ref, approve=name == "approve")


def _on_pull(tx: Tx, trigger: Trigger, session: Session, name: str, ref: str | None) -> str:
    """Answer a command on a pull request. Outsiders may read there, so it reaches one session and quotes nothing."""
    if name not in ("status", "stop", "resume") or ref not in (None, session.ref):
        return "A command here reaches only this pull request's session. Give this one where the work was asked for."
    if name == "stop":
        _stop(tx, trigger, session.ref)
    elif name == "resume":
        sessions.extend_budget(tx, session, trigger.sender)
    return f"{session.ref} is {_state(tx, session)}."


def _state(tx: Tx, session: Session) -> str:
    return standings.of(tx, session).label


def _decide(tx: Tx, trigger: Trigger, words: str, *, approve: bool) -> str:
    ref, always = words.split()[0], approve and words.split()[1:] == ["always"]
    approval = tx.find(Approval, ref)
    if approval is None or not approvals.is_asked_in(approval, trigger.space):
        return f"There is no request {headline(ref, 40)} here."
    if refusal := approvals.refusal(tx, approval, trigger.sender, approve=approve, always=always):
        return refusal
    approvals.decide(tx, approval, "approved" if approve else "denied", by=trigger.sender, always=always)
    return f"{approval.ref} is {approval.state}{' from now on' if always else ''}."


def _status(tx: Tx, trigger: Trigger) -> str:
    query = select(Session).where(Session.state.in_(LIVE), Session.space == trigger.space, Session.parent_id.is_(None))
    query = query.where(~Session.speculative | Session.following)  # unasked work is silent until it has succeeded
    live = list(tx.scalars(query.order_by(Session.id != trigger.thread.session_id, Session.id.desc())))
    lines = ["I've been halted."] if halt_state.current(tx) else []
    lines += [f"{session.ref} is {_state(tx, session)}: {headline(session.brief)}" for session in live[:_LISTED]]
    if len(live) > _LISTED:
        lines.append(f"... and {len(live) - _LISTED} more, which `nightdesk status` lists.")
    planned = [f"Scheduled {schedules.describe(each)}" for each in schedules.active(tx, trigger.space)]
    return "\n".join([*(lines or ["Nothing is running."]), *planned])


def _named(tx: Tx, trigger: Trigger, ref: str | None) -> list[Session]:
    """Return the named live session, or else all that this thread asked for. An outsider reaches only their own."""
    here = Session.space == trigger.space
    if ref and spaces.person_of(trigger.space):  # where the Router lists their own work for the team too
        here |= (Session.space == spaces.TEAM) & (Session.requester == trigger.sender)
    query = select(Session).where(Session.state.in_(LIVE), here)
    if ref:
        query = query.where(Session.id == Session.number_of(ref))
    else:
        linked = Session.id.in_(select(Link.session_id).where(Link.thread_id == trigger.thread_id))
        query = query.where(linked | (Session.id == trigger.thread.session_id))  # a steer's thread has no link at first
    if trigger.role != "member":
        query = query.where(Session.requester == trigger.sender)
    return list(tx.scalars(query.order_by(Session.id))) or ([] if ref else _only_one_in_room(tx, trigger))


def _only_one_in_room(tx: Tx, trigger: Trigger) -> list[Session]:
    """Return the room's live session if it has exactly one. In a flat direct chat, a command is its own thread."""
    if not trigger.thread.room or spaces.person_of(trigger.space) != trigger.sender:
        return []
    query = select(Session).join(Link).join(Thread, Thread.id == Link.thread_id).where(Session.state.in_(LIVE))
    found = set(
        tx.scalars(query.where(Session.space == trigger.space, Thread.room == trigger.thread.room, ~Session.following))
    )
    return list(found) if len(found) == 1 else []


def _stop(tx: Tx, trigger: Trigger, ref: str | None) -> str:
    lines = []
    for session in _named(tx, trigger, ref):
        is_theirs = trigger.sender == session.requester and not session.investigating
        if not is_theirs or len(session.audience) > 1 or session.space != trigger.space:
            sessions.notify(tx, session, sessions.stop_notice(tx, session, trigger.sender), skip=[trigger.thread])
        sessions.stop(tx, session, trigger.sender)
        audit.record(tx, "session-stopped", session.ref, by=trigger.sender, space=session.space)
        trigger.session = session
        lines.append(f"Stopped {sessions.title(session)}.")
    for request in [] if ref else _undecided(tx, trigger):
        request.state, request.reason = "ignored", f"stopped by {trigger.sender}"
        lines.append(f"Dropped the request: {headline(request.text, 60)}")
    return "\n".join(lines) or ("No such session is running." if ref else "Nothing is running in this thread.")


def _undecided(tx: Tx, trigger: Trigger) -> list[Trigger]:
    """Return the sender's own requests in this thread that have not reached a Worker."""
    return tx.rows(Trigger, thread_id=trigger.thread_id, state="pending", sender=trigger.sender, addressed=True)
