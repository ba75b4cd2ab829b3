"""Where sessions stand: what each last did, what it waits for, and its pull requests."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import BindParameter, bindparam, select

from nightdesk.router.decide.view import times
from nightdesk.shared.base.text import headline, optional
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, Owner, Post, Pull, Session, Step
from nightdesk.shared.domain.standing import sessions as standings
from nightdesk.shared.model.replies import calls_of

_STEP_CHARS = 140
_PULLS = 3
_AWAITED = {  # by a standing's code
    "budget": "more budget",
    "model": "its model, whose calls fail",
    "machine": "a machine, as none is online for it",
    "owner": "its machine's owner",
    "no_worker": "a worker process, as none is running",
    "forks": "its forks",
    "agent": "its agent's answer",
    "agent_offline": "its agent, which is out of reach",
    "review": "its pull request's review and merge",
}
_IDS: BindParameter[list[int]] = bindparam("ids", expanding=True)

_ACTED = select(Step.id).where(Step.owner_id == Owner.id, Step.type == "reply", Step.created_at <= Session.acted_at)
_LAST_ACTS = (
    select(_ACTED.correlate(Owner, Session).order_by(Step.id.desc()).limit(1).scalar_subquery())
    .select_from(Session)
    .join(Owner, Owner.id == Session.prefix + Session.id.cast(Owner.id.type))
    .where(Session.id.in_(_IDS))
)
_OPENED = (
    select(Pull.session_id, Pull.url, Pull.state)
    .where(Pull.session_id.in_(_IDS), Pull.url.is_not(None))
    .order_by(Pull.id)
)


def of(tx: Tx, sessions: Sequence[Session]) -> dict[int, dict[str, object]]:
    """Return the fields for each session's line. The queries are made once, for any number of sessions."""
    ids = [session.id for session in sessions]
    facts, pulls = standings.facts_of(tx, sessions), defaultdict(list)
    acted = [step for (step,) in tx.columns(_LAST_ACTS, ids=ids) if step]
    steps = {step.owner_id: step for step in tx.copies(Step, id=acted)} if acted else {}
    for pull in tx.columns(_OPENED, ids=ids):
        pulls[pull.session_id].append(f"{pull.url} ({pull.state})")
    promised = defaultdict(list)
    for post in tx.copies(Post, session_id=ids):
        promised[post.session_id].append(post.place["label"])

    found = {}
    for session in sessions:
        if session.ended_at is None:
            step = steps.get(session.ref)
            fields = optional(last_step=step and _described(step, tx.now))
            fields |= optional(waits_for=session.id in facts and _awaited(tx, session, facts[session.id]))
            fields |= optional(outcome_will_be_posted_in=promised[session.id])
        else:
            fields = {"ended": f"{times.span(tx.now - session.ended_at)} ago"}
            fields |= optional(its_threads_were_told=session.investigating)  # its report did not pass the Router
        result = headline(session.result or "", 200)
        found[session.id] = fields | optional(result=result, pull_requests=pulls[session.id][-_PULLS:])
    return found


def _awaited(tx: Tx, session: Session, facts: standings.Facts) -> str | None:
    """Word the session's standing for the Router. What it has asked is named even while it works on."""
    standing = standings.derive(tx, session, facts)
    if standing.code != "budget" and facts.approvals:
        approval = facts.approvals[0]
        what = f", to {headline(approval.summary, 100)}" if approval.space == session.space else ""
        return f"the approval {Approval.ref_of(approval.id)}{what}"
    if standing.code != "budget" and session.question:
        return f"an answer to: {headline(session.question, 200)}"
    if standing.tone == "running" and facts.jobs:
        return f"a job, for {times.span(tx.now - facts.jobs[0].created_at)} now"
    return _AWAITED.get(standing.code)


def _described(step: Step, now: float) -> str:
    """Return a step's calls in brief. Their results are left out, as anyone may have written those."""
    calls = "; ".join(f"{call.name} {call.arguments[: 10 * _STEP_CHARS]}" for call in calls_of(step.data))
    return f"{times.span(now - step.created_at)} ago: {headline(calls or step.content, _STEP_CHARS)}"
