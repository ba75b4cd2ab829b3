"""How a session stands: its stored state says too little, as `waiting` covers a person, a command and a machine."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import BindParameter, Row, bindparam, case, exists, select, union_all
from sqlalchemy.orm import aliased

from nightdesk.shared.base.text import headline
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, Approval, Connection, Job, Machine, Owner, Pause, Session
from nightdesk.shared.domain.standing import base
from nightdesk.shared.domain.standing.base import Setup, Standing
from nightdesk.shared.turns import heartbeats, marks, owners

Awaited = Literal["an answer", "an approval", "budget", "review"]
Record = Row[*tuple[Any, ...]]

_IDS: BindParameter[list[int]] = bindparam("ids", expanding=True)
_FORK, _OWNER = aliased(Session), aliased(Owner)
_REF = Session.prefix + Session.id.cast(Owner.id.type)
_HAS_FORKS = exists().where(_FORK.parent_id == Session.id, _FORK.ended_at.is_(None))
_OPEN_JOB = exists().where(Job.session_id == Session.id, Job.state == "open")
_IS_AWAITED = Job.announce | Job.asked | Job.step_of.is_not(None) | (Job.id == Session.awaited_job_id)
_IS_PENDING = Approval.state == "pending"
_ASKS = Session.id.in_(select(Approval.session_id).where(_IS_PENDING))
_ASKS_FOR_HOST = Session.id.in_(select(Connection.session_id).join(Approval).where(_IS_PENDING))
# What a session that rests needs from a person, or NULL. It is SQL, so that sessions can be counted without being read.
_NEED = case(
    (Session.state != "waiting", None),
    (exists().where(_OWNER.id == _REF, _OWNER.held_by.is_not(None)), "budget"),
    (_ASKS | _ASKS_FOR_HOST, "an approval"),
    (Session.question.is_not(None), "an answer"),
    (Session.following & ~(Session.continues | _OPEN_JOB.where(_IS_AWAITED) | _HAS_FORKS), "review"),
)
# More will come of it without anyone's help. Before a review, that may be just its diff.
IS_WORKING = Session.state.in_(LIVE) & (_NEED.is_(None) | (Session.following & _OPEN_JOB & (_NEED == "review")))
_OWN = (
    select(
        Session.id,
        Owner.held_by,
        Owner.next_at_cap,
        Owner.failures,
        Owner.lease_until,
        select(Machine.online_until).where(Machine.id == Session.machine_id).scalar_subquery().label("online_until"),
        _HAS_FORKS.label("has_forks"),
        _NEED.label("need"),
    )
    .outerjoin(Owner, Owner.id == _REF)
    .where(Session.id.in_(_IDS))
)
_ASKED = select(Approval.id, Approval.space, Approval.kind, Approval.job_id, Approval.summary, Approval.approver)
_PENDING = _ASKED.add_columns(Approval.created_at).where(_IS_PENDING)
_APPROVALS = select(
    union_all(
        _PENDING.add_columns(Approval.session_id).where(Approval.session_id.in_(_IDS)),
        _PENDING.add_columns(Connection.session_id).join(Connection).where(Connection.session_id.in_(_IDS)),
    ).subquery()
).order_by("id")
_JOBS = (
    select(Job.session_id, Job.by_service, Job.asked, Job.created_at)
    .join(Session, Session.id == Job.session_id)
    .where(Job.session_id.in_(_IDS), Job.state == "open", _IS_AWAITED)
    .order_by(Job.id)
)


@dataclass(frozen=True)
class Facts:
    """What bears on a live session, besides its own row."""

    own: Record
    approvals: list[Record]  # those that are pending, oldest first
    jobs: list[Record]  # those that it waits for, oldest first. Housekeeping, such as a diff, is left out


def facts_of(tx: Tx, sessions: Sequence[Session]) -> dict[int, Facts]:
    """Return the facts of those that are live. The queries are made once, for any number of sessions."""
    if not (live := {session.id for session in sessions if session.live}):
        return {}
    jobs, approvals = defaultdict(list), defaultdict(list)
    with tx.everywhere():  # a public session's approval is asked in the team's space
        own = tx.columns(_OWN, ids=[*live])
        for approval in tx.columns(_APPROVALS, ids=[*live]):
            approvals[approval.session_id].append(approval)
        for job in tx.columns(_JOBS, ids=[*live]):
            jobs[job.session_id].append(job)
    return {row.id: Facts(row, approvals[row.id], jobs[row.id]) for row in own}


def read_ahead(tx: Tx, sessions: Sequence[Session]) -> None:
    """Read the facts of many sessions at once, in a transaction that goes on to change nothing."""
    known = tx.notes.setdefault(Facts, {})
    known |= facts_of(tx, [session for session in sessions if session.id not in known])


def facts_about(tx: Tx, session: Session) -> Facts | None:
    known: dict[int, Facts] = tx.notes.get(Facts, {})
    return known.get(session.id) or facts_of(tx, [session]).get(session.id)


def of(tx: Tx, session: Session) -> Standing:
    return derive(tx, session, facts_about(tx, session))


def derive(tx: Tx, session: Session, facts: Facts | None) -> Standing:
    """Return the standing. Of several things that hold a session up, it names the one to deal with first."""
    if facts is None:
        return _ended(session)
    return (
        _for_person(tx, session, facts)
        or (base.HALTED if base.of_service(tx) is base.HALTED else None)
        or _for_agent(session, facts)
        or _for_machine(tx, session, facts)
        or _at_rest(session, facts)
        or base.of_service(tx)
        or _for_turn(tx, session, facts)
    )


def waiting_for(session: Session, facts: Facts | None) -> Awaited | None:
    """Return what a session that rests needs from a person, or None."""
    return facts.own.need if facts and session.state == "waiting" else None


def offline_since(tx: Tx, facts: Facts) -> float | None:
    """Return since when a job of the session has waited for a machine, if one does."""
    since = min((job.created_at for job in facts.jobs if not job.by_service), default=None)
    last_seen = facts.own.online_until or 0
    return max(since, last_seen) if since is not None and last_seen <= tx.now else None


def _ended(session: Session) -> Standing:
    if session.state == "failed":
        silent = "Nobody had asked for it, so nobody was told." if session.speculative and not session.parent_id else ""
        return Standing("failed", "failed", "failed", silent)
    return Standing("done", "done", "done") if session.state == "done" else Standing("stopped", "stopped", "stopped")


def _for_person(tx: Tx, session: Session, facts: Facts) -> Standing | None:
    need = waiting_for(session, facts)
    if facts.own.held_by:
        return base.at_cap(facts.own.held_by, session.requester)
    awaited = session.awaited_job_id  # a short wait for a job keeps it `running`
    holding = (each for each in facts.approvals if need or (awaited and each.kind in marks.APPROVALS))
    if approval := next(holding, None):
        what = f": may it {headline(approval.summary, 100)}?" if approval.space == session.space else "."
        detail = f"It has asked {approval.approver}, in {Approval.ref_of(approval.id)}{what}"
        return Standing("approval", "waiting for an approval", "waiting", detail)
    if need == "an answer":
        return Standing("answer", "waiting for an answer", "waiting", f"It asks: {headline(session.question or '')}")
    if need == "review":
        return Standing("review", "waiting for review", "waiting", "It follows its pull request until that is closed.")
    return None


def _for_agent(session: Session, facts: Facts) -> Standing | None:
    if session.agent and facts.own.failures:
        return Standing("agent_offline", "waiting for an agent", "waiting", f"{session.agent} is out of reach.")
    return Standing("agent", "with another agent", "running", f"{session.agent} has it.") if session.agent else None


def _for_machine(tx: Tx, session: Session, facts: Facts) -> Standing | None:
    waits = session.state == "waiting" or session.awaited_job_id is not None  # or its model has more to do meanwhile
    is_offline = waits and offline_since(tx, facts) is not None
    is_offline |= _awaits_copy(session) and (facts.own.online_until or 0) <= tx.now
    if is_offline and session.machine_id:
        detail = f"The machine {session.machine_id} is offline. It goes on when that is back."
        return Standing("machine", "waiting for its machine", "waiting", detail)
    if is_offline:
        detail = "No machine is online. It goes on when one connects."
        return Standing("machine", "waiting for a machine", "waiting", detail)
    if waits and any(job.asked for job in facts.jobs):
        detail = f"It needs an approval on {session.machine_id} itself, where the daemon shows the question."
        return Standing("owner", "waiting for its machine's owner", "waiting", detail)
    return None


def _awaits_copy(session: Session) -> bool:
    return bool(session.parent_id and session.saved_job_id and session.workspace == "none")


def _at_rest(session: Session, facts: Facts) -> Standing | None:
    """Return what the session waits for that needs nobody, if it has nothing to ask its model meanwhile."""
    if session.state != "waiting" and not (session.state == "running" and session.awaited_job_id):
        return None
    if any(not job.by_service for job in facts.jobs):
        return Standing("command", "running a command", "running")
    if facts.jobs or session.awaited_job_id:
        return Standing("working", "working", "running")
    if facts.own.has_forks:
        return Standing("forks", "waiting for its forks", "running")
    return Standing("idle", "idle", "waiting", "It has nothing to do until someone writes to it.")


def _for_turn(tx: Tx, session: Session, facts: Facts) -> Standing:
    own, patience = facts.own, Setup.of(tx).worker_seconds
    if session.state == "running" and (own.lease_until or 0) > tx.now and not own.failures:
        return Standing("working", "working", "running")
    if patience and tx.now - heartbeats.last(tx, "worker") > patience:
        detail = "No worker is running. It goes on when the operator starts one."
        return Standing("no_worker", "waiting for a worker", "waiting", detail)
    if own.failures:
        return base.after_failed_call(None if session.model else tx.get(Pause, owners.SESSION.queue))
    if own.next_at_cap is not None:
        detail = "Calls that are under way may fill a budget, so it waits for them to end."
    elif session.state == "running":
        detail = "The process that ran it has stopped. Another takes it over."
    else:
        detail = "It waits for a copy of its parent's workspace." if _awaits_copy(session) else ""
    return Standing("queued", "queued", "running", detail)
