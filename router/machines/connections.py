"""Counts each session's network connections by host, and tells its Worker about the refused ones."""

from collections.abc import Iterator
from dataclasses import replace

from nightdesk.daemon.protocol.frames import MAX_OUTPUT_CHARS, Connections, Indexes, ProtocolError, Result, ref_in
from nightdesk.router.access import masking
from nightdesk.router.access.vault import Vault
from nightdesk.shared.base import spaces
from nightdesk.shared.base.host_patterns import checked
from nightdesk.shared.base.text import clean, clip, headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Connection, Host, Job, Machine, Session
from nightdesk.shared.domain.work import hosts

MOST_HOSTS = 500  # on one session's record; the rest are counted together
OTHERS = "(others)"
REFUSAL = "[Nightdesk sandbox: {}.]"
_TOLD = 5


def session_on(tx: Tx, machine: str, wire_id: str) -> Session | None:
    session = tx.find(Session, ref_in(wire_id))
    return session if session and (session.wire_id, session.machine_id) == (wire_id, machine) else None


def record(tx: Tx, machine: str, frame: Connections, vault: Vault) -> None:
    if not 0 < frame.count < 2**31 or len(frame.host) > 253:
        raise ProtocolError("connections.count or connections.host is out of range")
    if not (session := session_on(tx, machine, frame.session)):
        return
    host = masked(tx, session, frame.host, vault)
    is_new = not tx.first(Connection, session_id=session.id, host=host)
    if is_new and tx.count(Connection, Connection.session_id == session.id) >= MOST_HOSTS:
        host = OTHERS
    row = row_for(tx, session, host)
    row.last_at = tx.now
    if frame.outcome == "refused":
        row.refused += frame.count
        return
    row.allowed += frame.count
    if frame.setup is not None:
        _allow_for_project(tx, session, host, frame.setup)


def note_indexes(tx: Tx, machine: str, frame: Indexes) -> None:
    """Store the machine's package indexes, for display only: each host question says itself if it is for one."""
    tx.get_one(Machine, machine).indexes = [headline(clean(host), 253) for host in frame.hosts[:50]]


def row_for(tx: Tx, session: Session, host: str) -> Connection:
    new = Connection(space=session.space, session_id=session.id, host=host, allowed=0, refused=0, last_at=tx.now)
    return tx.first(Connection, session_id=session.id, host=host) or tx.insert(new)


def masked(tx: Tx, session: Session, host: str, vault: Vault) -> str:
    """Return the host's name with any secret in it masked.

    Host names arrive in lower case. The padding keeps the name's ends from being taken for the ends of a cut secret.
    """
    secrets = [(name, type(value)(value.lower())) for name, value in vault.to_mask(tx, session.space)]  # Whole stays so
    return masking.mask(f" {host} ", secrets).strip()


def pending_notice(host: str, question: Approval) -> str:
    return (
        f"{host} is not allowed yet. {question.approver} has been asked, in {question.ref}, and an event will bring "
        "the answer. Wait for it and then try again, or do without"
    )


def with_refusals(tx: Tx, result: Result) -> Result:
    """Append to a job's output why its connections were refused, since most programs show only a status code.

    Among the steps of service jobs only a checkout's get this, since the Worker reads no others.
    """
    job = tx.find(Job, ref_in(result.job))
    if not job or (job.step_of and tx.get_one(Job, job.step_of).operation.type != "checkout"):
        return result
    reasons = [*result.refusals, *(_asked_meanwhile(tx, job) if job.operation.type == "command" else ())]
    if not (told := [reason for reason in dict.fromkeys(reasons) if reason not in result.output][-_TOLD:]):
        return result
    notes = "".join(f"\n{REFUSAL.format(headline(reason, 600))}" for reason in told)
    return replace(result, output=clip(result.output, MAX_OUTPUT_CHARS - len(notes)) + notes)


def _asked_meanwhile(tx: Tx, job: Job) -> Iterator[str]:
    """Yield a notice for each host asked about since the job began. A restarted daemon has forgotten them."""
    for row in tx.rows(Connection, session_id=job.session_id):
        question = tx.get(Approval, row.approval_id) if row.approval_id else None
        if question and question.state == "pending" and question.created_at >= job.created_at:
            yield pending_notice(row.host, question)


def _allow_for_project(tx: Tx, session: Session, host: str, project: str) -> None:
    project = project or (session.machine and session.machine.workspace) or ""
    if spaces.is_public(session.space) or project not in hosts.projects_of(tx, session):
        return
    try:
        new = Host(space=session.space, pattern=checked(host), access="downloads", project=project)
    except ValueError:
        return
    if "*" not in host and not tx.first(Host, space=new.space, pattern=new.pattern, project=project):
        hosts.allow(tx, new)
