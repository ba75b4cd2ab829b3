"""Each space's list of allowed hosts, and how answers to questions about hosts change it."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import func, select

from nightdesk.shared.base import spaces
from nightdesk.shared.base.host_patterns import matches
from nightdesk.shared.base.text import new_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Rows
from nightdesk.shared.db.schema import Approval, Connection, Host, Pull, Secret, Session
from nightdesk.shared.domain.history import audit
from nightdesk.shared.domain.work import inbox, pulls
from nightdesk.shared.settings.main import Sandbox, Tcp
from nightdesk.shared.turns import marks

TOPIC = "hosts"  # published whenever a decision on a connection may have changed
_BRIEFED = 20
_ANOTHERS = "That was for another task only. Connect again to ask for this one."


def of_session(tx: Tx, session: Session) -> list[Host]:
    """Return the entries that apply to the session: its space's and the team's, with its task's and projects'."""
    where: dict[str, Any] = {"space": (session.space, spaces.TEAM), "suspended": False}
    listed = [*tx.rows(Host, session_id=None, **where), *tx.rows(Host, session_id=session.root.id, **where)]
    projects = [None, *projects_of(tx, session)]
    return [row for row in listed if row.project in projects]


def needs(space: str) -> list[Rows]:
    """Return what a new session's `briefing` reads, for a transaction's plan."""
    return [Rows(Host, session_id=None, space=(space, spaces.TEAM))]


def projects_of(tx: Tx, session: Session) -> list[str]:
    """Return the workspace that the session has a copy of, and the repositories that it has checked out."""
    copied = [session.machine.workspace] if session.machine and session.machine.workspace else []
    return copied + [pull.repository for pull in tx.rows(Pull, session_id=session.id)]


def covering(listed: Iterable[Host], host: str) -> Host | None:
    """Return the entry that allows the host the most, preferring a person's entry to a setup's."""
    found = (row for row in listed if matches(row.pattern, host))
    return min(found, key=lambda row: (row.access != "open", row.project is not None), default=None)


def briefing(tx: Tx, session: Session, sandbox: Sandbox) -> str | None:
    """Return what the session's Worker should know of the network, or None if there is nothing to know."""
    places = ", ".join(f"{each.to} at 127.0.0.1:{each.port}" for each in tcp_of(session, sandbox))
    is_unsandboxed = session.machine and session.machine.sandbox == "host"
    tcp = f"Granted servers, for any protocol: {places}." if places and not is_unsandboxed else None
    return " ".join(filter(None, [_limits(tx, session, sandbox), tcp])) or None


def _limits(tx: Tx, session: Session, sandbox: Sandbox) -> str | None:
    if sandbox.network == "none":
        return "Commands have no network."
    if sandbox.allow_hosts:
        return f"Commands reach only these hosts, over HTTP and HTTPS: {', '.join(sandbox.allow_hosts[:_BRIEFED])}."
    is_unsandboxed = session.machine and session.machine.sandbox == "host"
    if sandbox.network == "internet" or is_open_to(tx, session) or is_unsandboxed:
        return None
    listed = sorted({row.pattern for row in of_session(tx, session)})
    shown = [*listed[:_BRIEFED], *(["and more"] if listed[_BRIEFED:] else [])]
    named = f" and these hosts: {', '.join(shown)}" if shown else ""
    other = "Other hosts are refused."
    if not session.speculative:
        other = "Connecting elsewhere asks a person, once a task: if you need several hosts, connect to all at once."
    return f"Over HTTP and HTTPS, commands reach the package indexes{named}. {other}"


def tcp_of(session: Session, sandbox: Sandbox) -> list[Tcp]:
    """Return the session's TCP destinations. Like secrets, they are not for speculation or a personal machine."""
    if session.speculative or (session.machine and session.machine.owner):
        return []
    granted = [each for each in sandbox.tcp if session.space in each.spaces]
    return [each for each in granted if each.investigate or not session.investigating]


def is_open_to(tx: Tx, session: Session) -> bool:
    """Return whether the session may reach any host, because it holds nothing private that it could leak."""
    return spaces.is_public(session.space) and not pulls.holds_private(tx, session)


def awaited_by(tx: Tx, session: Session) -> bool:
    """Return whether the session waits on a question about a host, which may be another task's question."""
    asked = select(Connection.approval_id).filter_by(session_id=session.id)
    return bool(tx.count(Approval, Approval.state == "pending", Approval.id.in_(asked)))


def version(tx: Tx) -> object:
    """Return a value that changes whenever a decision on a host may have changed, in case a wake-up was lost."""
    asked = select(Approval.id).filter_by(state="pending", kind="host")
    parts = (select(Host.id).where(~Host.suspended), select(Secret.id).where(~Secret.retired, ~Secret.suspended), asked)
    ids = [part.subquery().c.id for part in parts]
    totals = [select(total(column)).scalar_subquery() for column in ids for total in (func.max, func.sum)]
    return tuple(tx.execute(select(*totals)).one())


def allow(tx: Tx, new: Host) -> Host:
    """Add an entry, replacing any for the same host, task and project."""
    for row in tx.rows(Host, space=new.space, pattern=new.pattern, session_id=new.session_id, project=new.project):
        tx.delete(row)
    new.created_at = tx.now
    tx.topics.add(TOPIC)
    tx.insert(new)
    if new.session_id is None and new.project is None:
        audit.record(tx, "host-allowed", new.pattern, by=new.allowed_by, space=new.space, access=new.access)
        with tx.everywhere():
            _settle(tx, new.allowed_by)
    return new


def _settle(tx: Tx, person: str | None) -> None:
    """Approve each pending question whose hosts are now all on its space's list."""
    for question in tx.rows(Approval, kind="host", state="pending"):
        listed = of_session(tx, tx.get_one(Session, question.session_id))
        for_all = [row for row in listed if row.session_id is None and row.project is None]
        if (names := question.proposal.get("hosts")) and all(covering(for_all, name) for name in names):
            audit.record(tx, "approved", question.ref, by=person, space=question.space, kind="host", always=True)
            question.state, question.always, question.decided_by = "approved", True, person
            _wake(tx, question)


def remove(tx: Tx, row: Host) -> None:
    """Remove an entry. The audit log names no host that only a task or a project had: a model may have made it up."""
    is_standing = row.session_id is None and row.project is None
    audit.record(tx, "host-removed", row.pattern if is_standing else row.ref, space=row.space)
    tx.delete(row)
    tx.topics.add(TOPIC)


def decided(tx: Tx, approval: Approval) -> None:
    if approval.state == "approved":
        asker = tx.get_one(Session, approval.session_id)
        task, person = None if approval.always else asker.id, approval.decided_by
        for name in approval.proposal.get("hosts", []):
            # An investigation only downloads from its space's hosts, so it needs an entry of its own.
            for whose in dict.fromkeys([task, asker.id if asker.investigating else task]):
                allow(tx, Host(space=asker.space, pattern=name, access="open", session_id=whose, allowed_by=person))
    _wake(tx, approval)


def _wake(tx: Tx, question: Approval) -> None:
    """Tell the question's task and each waiting session the answer. Any that it does not cover must ask again."""
    tx.topics.add(TOPIC)
    event = new_event("approval", approval=question.ref, state=question.state, hosts=question.proposal.get("hosts", []))
    is_for_its_task = question.state == "cancelled" or (question.state == "approved" and not question.always)
    waited = Session.id.in_(select(Connection.session_id).filter_by(approval_id=question.id))
    concerned = tx.scalars(select(Session).where(waited | (Session.id == question.session_id))).all()
    marks.all_held_up(tx, "command_approval", {session.id: question.created_at for session in concerned})
    for session in concerned:
        advice = {"text": _ANOTHERS} if is_for_its_task and session.root.id != question.session_id else {}
        if session.live:
            inbox.put(tx, session, "job", event | advice)
