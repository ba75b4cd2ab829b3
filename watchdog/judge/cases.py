"""Which sessions the judge looks at, what it is shown, and what follows from its verdict."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field
from sqlalchemy import Row, bindparam, exists, func, select

from nightdesk.shared.base import metrics
from nightdesk.shared.base.text import Event, clip, headline, json_line, json_lines, new_event, steer_event, tokens
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import LIVE, InboxItem, Job, Session, Step
from nightdesk.shared.domain.calls import withholding
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.standing import sessions as standings
from nightdesk.shared.domain.work import inbox, jobs, sessions
from nightdesk.shared.model.tools import Text, Tool
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import owners

OVERDUE_PERIODS = 12
_STEPS = 40
_STEP_CHARS = 800
_REQUESTS = 8
_AT_ONCE = 32  # sessions that are read together
_CHILD = Session.__table__.alias().c
_HAS_JOB = exists().where(Job.session_id == Session.id, Job.state == "open")
_HAS_CHILD = exists().where(_CHILD.parent_id == Session.id, _CHILD.ended_at.is_(None))
# Thousands may be waiting for their reviews or their jobs, so those are not even read.
_UNJUDGED = (
    select(Session.id, Session.space)
    .where(Session.state.in_(LIVE), Session.question.is_(None), Session.judged_at <= bindparam("since"))
    .where(Session.agent.is_(None))  # another agent's work has a time limit instead
    .where((Session.acted_at > Session.judged_at) | (Session.judged_at <= bindparam("overdue")))
    .where(~Session.following | (Session.state != "waiting") | Session.continues | _HAS_JOB | _HAS_CHILD)
    .order_by(Session.judged_at)
)


class Verdict(Tool):
    """Rule on the session."""

    state: Literal["progressing", "stuck", "drifting"]
    reason: Text = Field(description="One or two sentences.")


@dataclass(frozen=True)
class Case:
    session: int
    ref: str
    events: str
    quiet: bool  # it has only been waiting for a job
    scope: spans.Scope | None = None


def due(tx: Tx, period: float, space: str | None = None) -> Iterator[Session]:
    """Yield the sessions that have done something since their last judgement, and quiet ones that are overdue.

    The one that has waited longest comes first. They are read only as they are asked for, as there may be thousands.
    """
    numbers = [number for number, within in _unjudged(tx, period) if space in (None, within)]
    return _due_of(tx, numbers, period)


def spaces_due(tx: Tx, period: float) -> list[str]:
    """Return the spaces that have a session to look at."""
    numbers = defaultdict[str, list[int]](list)
    for number, space in _unjudged(tx, period):
        numbers[space].append(number)
    return [space for space in numbers if next(_due_of(tx, numbers[space], period), None)]


def _unjudged(tx: Tx, period: float) -> Sequence[Row[*tuple[Any, ...]]]:
    return tx.columns(_UNJUDGED, since=tx.now - period, overdue=tx.now - OVERDUE_PERIODS * period)


def _due_of(tx: Tx, numbers: list[int], period: float) -> Iterator[Session]:
    for at in range(0, len(numbers), _AT_ONCE):
        some = numbers[at : at + _AT_ONCE]
        facts = standings.facts_of(tx, resting := tx.copies(Session, id=some, state="waiting"))
        for_people = {each.id for each in resting if standings.waiting_for(each, facts[each.id])}
        for number in some:
            if number not in for_people and _is_due(tx, session := tx.get_one(Session, number), period):
                yield session


def _is_due(tx: Tx, session: Session, period: float) -> bool:
    held_up = not (session.machine and session.machine.online(tx.now))
    stalled = tx.count(
        Job, Job.session_id == session.id, Job.state == "open", *([] if held_up else [Job.asked.is_(True)])
    )
    if stalled:  # by a person or a machine, and no fault of its own
        return False
    if _is_quiet(tx, session, period):
        return tx.now - max(session.judged_at, session.acted_at) >= OVERDUE_PERIODS * period
    # A nudge can't have helped before it has been read.
    unheard = session.warnings and any(item.kind == "note" for item in inbox.unread(tx, session))
    return session.acted_at > session.judged_at and not unheard


def _is_quiet(tx: Tx, session: Session, period: float) -> bool:
    """Return whether the session only waits. One that loops through slow jobs has made a call lately, so is not."""
    awaits = session.awaited_job_id is not None or session.state == "waiting"
    return awaits and (tx.now - session.acted_at >= period / 2 or session.acted_at <= session.judged_at)


def open_case(tx: Tx, session: Session, period: float, budget: int) -> Case:
    head: list[Event] = [new_event("brief", session=session.ref, text=clip(session.brief, 2000))]
    said = select(InboxItem).where(InboxItem.session_id == session.id, InboxItem.trigger_id.is_not(None))
    for item in reversed(tx.scalars(said.order_by(InboxItem.id.desc()).limit(_REQUESTS)).all()):
        if item.trigger:
            head.append(new_event("said", sender=item.trigger.sender, text=clip(item.trigger.wording, _STEP_CHARS)))
    quotes = withholding.quotes_in(tx, session)
    tail: list[Event] = []
    awaited = tx.rows(Job, id=session.awaited_job_id, state="open") if session.awaited_job_id else []
    for job in [*awaited, *jobs.running(tx, session)][:10]:
        command = headline(quotes.remove(getattr(job.operation, "command", "")), 200)
        tail.append(new_event("running", job=job.ref, seconds=round(tx.now - job.created_at), command=command))
    own = (Step.owner_id == session.ref, Step.type.in_(("events", "reply", "result")))
    total = tx.scalar(select(func.count()).where(*own))
    tail.append(new_event("status", state=session.state, steps=total, warnings=session.warnings))
    room, recent = budget - tokens(json_lines([*head, *tail])), []
    for step in tx.scalars(select(Step).where(*own).order_by(Step.id.desc()).limit(_STEPS)):
        recent.append(line := json_line(_step_event(tx, step)))
        if (room := room - tokens(line)) < 0:
            break
    events = "\n".join([json_lines(head), *reversed(recent), json_lines(tail)])
    scope = spans.Scope([session.trace], session.space, session.ref)
    return Case(session.id, session.ref, events, _is_quiet(tx, session, period), scope)


def _step_event(tx: Tx, step: Step) -> Event:
    text = clip(steps.text_of(step), _STEP_CHARS)
    return new_event("step", type=step.type, seconds_ago=round(tx.now - step.created_at), text=text)


def apply_verdict(tx: Tx, case: Case, verdict: Verdict | None) -> str:
    """Act on the verdict and return what was done. Bad ones in a row nudge, then tell the Router, then stop."""
    session = tx.get_one(Session, case.session)
    session.judged_at = tx.now
    if verdict is None or not session.live or session.question:
        return "nothing"
    tx.after_commit(metrics.VERDICTS.labels(verdict.state).inc)
    reason = headline(verdict.reason, 500)
    steps.append(tx, owners.SESSION.of(tx, session), "note", "watchdog", f"Verdict: {verdict.state}. {reason}")
    if verdict.state == "progressing":
        session.warnings = 0
        return "nothing"
    if case.quiet and session.warnings >= 2:  # silence never kills a job
        return "nothing"
    session.warnings += 1
    if session.warnings == 1:
        action, text = "nudged", f"You seem to be {verdict.state}: {reason} Change course, or finish and say why."
        inbox.put(tx, session, "note", steer_event("watchdog", text))
    elif session.warnings == 2:
        then = "It waits until someone steers or stops it." if case.quiet else "I'll stop it if that goes on."
        action, text = "reported", f"{sessions.title(session)} seems {verdict.state}: {reason} {then}"
        sessions.tell_router(tx, session, verdict.state, text, source="watchdog")
    else:
        action, text = "stopped", f"I stopped {sessions.title(session)}, which was {verdict.state}: {reason}"
        sessions.notify(tx, session, f"{text} Its work so far is kept.")
        sessions.stop(tx, session, "the Watchdog")
    tx.after_commit(metrics.ACTIONS.labels(action).inc)
    return action
