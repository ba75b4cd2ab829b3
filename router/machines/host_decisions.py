"""Decides whether a session may connect to a host, and asks a person the one question that its task may ask."""

from dataclasses import replace

from sqlalchemy import func, select

from nightdesk.daemon.protocol.frames import HostDecision, HostQuestion
from nightdesk.router.access.vault import Vault
from nightdesk.router.machines import connections
from nightdesk.shared.base import spaces
from nightdesk.shared.base.host_patterns import checked, matches
from nightdesk.shared.base.text import clip
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Connection, Job, Session, Trigger
from nightdesk.shared.domain.team import grants
from nightdesk.shared.domain.work import approvals, hosts, messages
from nightdesk.shared.settings.main import Sandbox

WAIT_SECONDS = 20  # from a question to the refusal of the connections that wait for it
MOST_HOSTS = 10  # in one question, so that a person reads them all
_SHOWN_COMMANDS, _COMMAND_CHARS = 5, 1000


def decide_connection(tx: Tx, machine: str, asked: HostQuestion, sandbox: Sandbox, vault: Vault) -> HostDecision | None:
    """Return the decision on a connection, or None if a person has to be asked."""
    refused = HostDecision(asked.session, asked.host, asked.ground, "refused")
    if not (session := connections.session_on(tx, machine, asked.session)):
        return replace(refused, reason="the service does not know this session")
    if decision := _by_the_lists(tx, session, refused, sandbox):
        return vault.add_credentials(tx, session, _for_reading(tx, session, decision))
    if (question := _question_about(tx, session, asked.host)) and question.state == "pending":
        left = max(0, question.created_at + WAIT_SECONDS - tx.now)
        return replace(
            refused, access="pending", reason=connections.pending_notice(asked.host, question), wait_seconds=left
        )
    if cause := _why_not_ask(tx, session, asked.host, vault):
        return replace(refused, reason=f"{asked.host} is not allowed, and {cause}")
    return None


def ask_person(tx: Tx, machine: str, host_questions: list[HostQuestion], sandbox: Sandbox, vault: Vault) -> None:
    """Ask one question for a task's hosts, or join one that covers them. It outlasts the fork that wanted them."""
    unruled = [each for each in host_questions if not decide_connection(tx, machine, each, sandbox, vault)]
    askers = [
        (session, each.host) for each in unruled if (session := connections.session_on(tx, machine, each.session))
    ]
    if not askers:
        return
    task, wanted = askers[0][0].root, sorted({host for _, host in askers})[:MOST_HOSTS]
    question = _own_question(tx, task) or _shared_question(tx, task, wanted)
    if question is None:
        names = ", ".join(f"`{host}`" for host in wanted)  # as code, which no chat makes a link of
        summary = f"let {task.ref} connect to {names}, where it could send what it has"
        text = _commands(tx, [session.id for session, _ in askers])
        question = Approval(kind="host", summary=summary, text=text, proposal={"hosts": wanted})
        here = messages.home(tx) if spaces.is_public(task.space) else task.audience[0]
        approvals.ask(tx, question, here, _approver(tx, task), task)
    for session, host in askers:
        if host in wanted:
            connections.row_for(tx, session, host).approval_id = question.id


def _own_question(tx: Tx, task: Session) -> Approval | None:
    """Return the question that the task has asked since a member last spoke to it, if any."""
    asked = select(Approval).filter_by(kind="host", session_id=task.id)
    return tx.scalars(asked.where(Approval.created_at >= _last_request_at(tx, task))).first()


def _shared_question(tx: Tx, task: Session, wanted: list[str]) -> Approval | None:
    approvers = [_approver(tx, task), approvals.ANY_MEMBER]
    pending = tx.rows(Approval, kind="host", state="pending", space=task.space, approver=approvers)
    return next((each for each in pending if {*wanted} <= {*each.proposal.get("hosts", [])}), None)


def _by_the_lists(tx: Tx, session: Session, refused: HostDecision, sandbox: Sandbox) -> HostDecision | None:
    host, ground = refused.host, refused.ground
    opened = replace(refused, access="open", named=True)
    if sandbox.network == "none" and ground != "machine":
        return replace(refused, reason='sandbox.network is "none"')
    if sandbox.allow_hosts:
        if any(matches(pattern, host) for pattern in sandbox.allow_hosts):
            return opened
        return replace(refused, reason=f"{host} is not listed in sandbox.allow_hosts")
    listed = hosts.covering(hosts.of_session(tx, session), host)
    is_limited = listed and listed.project is None  # a person's "downloads only" outweighs a secret
    for_secret = any(matches(pattern, host) for secret in grants.usable_by(tx, session) for pattern in secret.hosts)
    if (listed and listed.access == "open") or (for_secret and not is_limited):
        return opened
    is_open = ground in ("machine", "setup") or sandbox.network == "internet" or hosts.is_open_to(tx, session)
    if is_open and ground != "mirror":
        return replace(opened, named=False)
    if listed or ground in ("index", "mirror"):
        reason = f"{host} is allowed for downloads only. The operator can allow more: nightdesk network allow {host}"
        return replace(opened, access="downloads", reason=reason)
    return None


def _for_reading(tx: Tx, session: Session, decision: HostDecision) -> HostDecision:
    """Limit an investigation to downloads, except from a host of its own secrets or one that a member let it reach."""
    if not session.investigating or decision.access != "open" or decision.ground == "setup":  # which holds no task
        return decision
    own = [row.pattern for row in hosts.of_session(tx, session) if row.session_id]
    own += [pattern for secret in grants.usable_by(tx, session) for pattern in secret.hosts]
    if any(matches(pattern, decision.host) for pattern in own):
        return decision
    return replace(decision, access="downloads", reason=f"an investigation may only download from {decision.host}")


def _why_not_ask(tx: Tx, session: Session, host: str, vault: Vault) -> str | None:
    if session.root.speculative or session.space == spaces.THINKERS:
        return "work that nobody asked for uses only the hosts that are"
    if not session.live or not session.audience:
        return "this session has nobody to ask"
    if connections.masked(tx, session, host, vault) != host:
        return "its name holds a secret"
    try:
        checked(host)
    except ValueError:
        return "it is neither a host's name nor an address"
    joined = _question_about(tx, session, host)
    if joined and joined.state in ("denied", "expired"):
        return f"the question about it, {joined.ref}, was {'denied' if joined.state == 'denied' else 'not answered'}"
    asked = _own_question(tx, session.root)
    if asked and not (asked.state == "pending" and host in asked.proposal.get("hosts", [])):
        return (
            f"a task asks only once, which this one did in {asked.ref}. If you need it, say so in a report: you can "
            "ask again once a person has answered"
        )
    return None


def _question_about(tx: Tx, session: Session, host: str) -> Approval | None:
    """Return the session's question about the host. A decided one counts until a member next speaks to the task."""
    row = tx.first(Connection, session_id=session.id, host=host)
    question = tx.get(Approval, row.approval_id) if row and row.approval_id else None
    is_current = question and (question.state == "pending" or question.created_at >= _last_request_at(tx, session))
    return question if is_current else None


def _last_request_at(tx: Tx, session: Session) -> float:
    said = select(func.max(Trigger.created_at)).filter_by(session_id=session.root.id, role="member", addressed=True)
    return tx.scalars(said.where(Trigger.state.in_(("dispatched", "forwarded")), Trigger.kind != "reminder")).one() or 0


def _approver(tx: Tx, task: Session) -> str:
    is_member = not task.investigating and tx.first(Trigger, session_id=task.id, sender=task.requester, role="member")
    return task.requester if is_member and not spaces.is_public(task.space) else approvals.ANY_MEMBER


def _commands(tx: Tx, sessions: list[int]) -> str:
    """List the sessions' running commands for the approver. Any may be the one, as they share one way out."""
    if shown := [*filter(None, map(_shown, tx.rows(Job, session_id=sessions, state="open")))]:
        more = [f"and {len(shown) - _SHOWN_COMMANDS} more"] if len(shown) > _SHOWN_COMMANDS else []
        return "\n".join(shown[-_SHOWN_COMMANDS:] + more)
    recent = sorted(tx.rows(Job, session_id=sessions, newest=True, limit=20), key=lambda job: -job.id)
    return f"No command is running now. The last was:\n{next(filter(None, map(_shown, recent)), '')}"


def _shown(job: Job) -> str | None:
    match job.operation:
        case operations.Command() as server if server.serves:
            return f"$ {clip(server.started_as[0], _COMMAND_CHARS)}  # the MCP server {server.serves}"
        case operations.Command(command=command) if not job.step_of:
            return f"$ {clip(command, _COMMAND_CHARS)}"
        case operations.Page(url=url):
            return f"fetch {clip(url, _COMMAND_CHARS)}"
    return f"({job.operation.type})" if job.by_service and job.operation.type != "mcp" else None
