"""Where sessions stand: what each last did, what it waits for, and its pull requests."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import BindParameter, bindparam, exists, select, union_all
from sqlalchemy.orm import aliased

from nightdesk.router.decide.view import times
from nightdesk.shared.base.text import headline, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Connection, Job, Machine, Owner, Post, Pull, Session, Step
from nightdesk.shared.model.replies import calls_of

_STEP_CHARS = 140
_PULLS = 3
_IDS: BindParameter[list[int]] = bindparam("ids", expanding=True)

_ACTED = select(Step.id).where(Step.owner_id == Owner.id, Step.type == "reply", Step.created_at <= Session.acted_at)
_FORK = aliased(Session)
_FACTS = (
    select(
        Session.id,
        Owner.held_by,
        Owner.failures,
        select(Machine.online_until).where(Machine.id == Session.machine_id).scalar_subquery().label("online_until"),
        exists().where(_FORK.parent_id == Session.id, _FORK.ended_at.is_(None)).label("has_forks"),
        _ACTED.correlate(Owner, Session).order_by(Step.id.desc()).limit(1).scalar_subquery().label("step"),
    )
    .join(Owner, Owner.id == Session.prefix + Session.id.cast(Owner.id.type))
    .where(Session.id.in_(_IDS))
)
_ASKED = select(Approval.id, Approval.summary).where(Approval.state == "pending")
_APPROVALS = select(
    union_all(
        _ASKED.add_columns(Approval.session_id).where(Approval.session_id.in_(_IDS)),
        _ASKED.add_columns(Connection.session_id).join(Connection).where(Connection.session_id.in_(_IDS)),
    ).subquery()
)
_JOBS = (
    select(Job.session_id, Job.id, Job.asked, Job.by_service, Job.created_at)
    .where(Job.session_id.in_(_IDS), Job.state == "open")
    .order_by(Job.id.desc())
)
_OPENED = (
    select(Pull.session_id, Pull.url, Pull.state)
    .where(Pull.session_id.in_(_IDS), Pull.url.is_not(None))
    .order_by(Pull.id)
)


def of(tx: Tx, sessions: Sequence[Session]) -> dict[int, dict[str, object]]:
    """Return the fields for each session's line. The queries are made once, for any number of sessions."""
    ids = [session.id for session in sessions]
    facts = {row.id: row for row in tx.columns(_FACTS, ids=ids)}
    acted = [row.step for row in facts.values() if row.step]
    steps = {step.owner_id: step for step in tx.copies(Step, id=acted)} if acted else {}
    approvals = {row.session_id: row for row in tx.columns(_APPROVALS, ids=ids)}
    oldest_jobs, pulls = {job.session_id: job for job in tx.columns(_JOBS, ids=ids)}, defaultdict(list)
    for pull in tx.columns(_OPENED, ids=ids):
        pulls[pull.session_id].append(f"{pull.url} ({pull.state})")
    promised = defaultdict(list)
    for post in tx.copies(Post, session_id=ids):
        promised[post.session_id].append(post.place["label"])

    def awaited(session: Session) -> str | None:
        own = facts[session.id]
        if own.held_by:
            return "more budget"
        if approval := approvals.get(session.id):
            return f"the approval {Approval.ref_of(approval.id)}, to {headline(approval.summary, 100)}"
        if session.question:
            return f"an answer to: {headline(session.question, 200)}"
        if own.failures:
            return "its model, whose calls fail"
        if job := oldest_jobs.get(session.id):
            if not job.by_service and (own.online_until or 0) <= tx.now:
                return "a machine, as none is online for it"
            return "its machine's owner" if job.asked else f"a job, for {times.span(tx.now - job.created_at)} now"
        if own.has_forks:
            return "its forks"
        return "its pull request's review and merge" if session.following and session.state == "waiting" else None

    found = {}
    for session in sessions:
        if session.ended_at is None:
            step = steps.get(session.ref)
            fields = optional(last_step=step and _described(step, tx.now), waits_for=awaited(session))
            fields |= optional(outcome_will_be_posted_in=promised[session.id])
        else:
            fields = {"ended": f"{times.span(tx.now - session.ended_at)} ago"}
            fields |= optional(its_threads_were_told=session.investigating)  # its report did not pass the Router
        result = headline(session.result or "", 200)
        found[session.id] = fields | optional(result=result, pull_requests=pulls[session.id][-_PULLS:])
    return found


def _described(step: Step, now: float) -> str:
    """Return a step's calls in brief. Their results are left out, as anyone may have written those."""
    calls = "; ".join(f"{call.name} {call.arguments[: 10 * _STEP_CHARS]}" for call in calls_of(step.data))
    return f"{times.span(now - step.created_at)} ago: {headline(calls or step.content, _STEP_CHARS)}"
