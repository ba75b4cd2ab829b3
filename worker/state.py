"""A session's state machine: what a reply changes, and what the session does next. All in transactions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile

from nightdesk.shared.base import spaces
from nightdesk.shared.base.broker import Lane
from nightdesk.shared.base.text import headline, json_line, steer_event
from nightdesk.shared.db import operations
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Approval, InboxItem, Job, Owner, Session
from nightdesk.shared.domain.calls import model_retries
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.team import corrections
from nightdesk.shared.domain.work import approvals, budgets, forks, hosts, inbox, jobs, messages, sessions
from nightdesk.shared.domain.work.budgets import Refusal
from nightdesk.shared.model.context import History, weight_of
from nightdesk.shared.model.models import Answer, CostEstimator
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.provider_errors import REMEDIES
from nightdesk.shared.model.replies import INNER_TEXT, Reply
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import marks, owners
from nightdesk.worker import calls, refusals, talk
from nightdesk.worker.tools.catalog import TOOLS

MAX_STRIKES = 5
_WAITING = re.compile(r"\W*waiting\W*", re.IGNORECASE)  # as the prompt has it
_WILL_WAIT = re.compile(
    r"(?:(?:I['\u2019]ll|I will|I['\u2019]m|I am|Still) )?wait(?:ing)?\b[\w ]{0,60}\W*", re.IGNORECASE
)
_ANSWER_STEPS = 5  # a follow-up that takes more than this is ordinary work


@dataclass(frozen=True)
class Ask:
    history: History
    events: str
    items: list[int]  # the inbox items behind `events`, consumed when the reply is committed
    speculative: bool
    usage: int
    model: str | None
    for_talk: bool = False  # only overheard talk calls for it
    stream: bool = False
    probe: bool = False


@dataclass(frozen=True)
class Wait:
    seconds: float
    job: int | None
    history: History


Crowded = Callable[[Lane], bool]
Move = Ask | Wait | None  # None: the turn is over


def next_move(
    tx: Tx, owner: Owner, settings: Settings, estimator: CostEstimator, crowded: Crowded | None = None
) -> Move:
    """Return what the session does next. If its lane is `crowded`, it goes to the back instead of calling a model."""
    session = owners.SESSION.subject(tx, owner)
    move = _choose_move(tx, owner, session, settings, estimator, crowded)
    if session.live:
        marks.begin(tx, owner, "model" if isinstance(move, Ask) else _awaited(tx, owner, session))
    return move


def _awaited(tx: Tx, owner: Owner, session: Session) -> marks.Doing:
    """Return what a session waits for that is not calling its model. What holds that up is marked when it ends."""
    if owner.held_by or owner.next_at_cap is not None:
        return "budget"
    if session.state == "queued":
        return "queue"
    if session.awaited_job_id:
        return "tool" if tx.get_one(Job, session.awaited_job_id).by_service else "command"
    with tx.everywhere():
        if any(each.kind not in marks.APPROVALS for each in tx.rows(Approval, session_id=session.id, state="pending")):
            return "approval"
    if session.question:
        return "answer"
    if running := jobs.running(tx, session):
        return "tool" if all(job.by_service for job in running) else "command"
    return "forks" if forks.live(tx, session) else "review" if session.following else "idle"


def _choose_move(
    tx: Tx, owner: Owner, session: Session, settings: Settings, estimator: CostEstimator, crowded: Crowded | None
) -> Move:
    generation = owner.generation
    if forks.awaits_workspace(tx, session):
        owners.park(tx, owner)
        return None
    estimator = estimator.of(session.model)
    if not owner.held_by:  # or each look at the budget would show as a start
        session.state = "running"
    if (seconds := calls.advance(tx, owner, session, settings)) is not None:
        return Wait(seconds, session.awaited_job_id, steps.history(tx, owner))
    if owner.generation != generation:
        return None
    if session.remind_at and session.remind_at <= tx.now:
        _remind(tx, session)
    items = inbox.unread(tx, session)
    owner.lane = _lane(session, items).value
    if not session.continues and all(talk.due_at(item, owner) > tx.now for item in items):
        _park(tx, owner, session, items, settings)
    elif session.strikes >= MAX_STRIKES:
        sessions.fail(tx, session, "my model kept giving replies that I can't use")
    elif session.steps >= settings.worker.max_steps:
        sessions.fail(tx, session, f"it reached its limit of {settings.worker.max_steps} steps")
    elif crowded and crowded(Lane(owner.lane)):
        session.state = "queued"
        owners.park(tx, owner, tx.now)
    else:
        return _ask(tx, owner, session, items, settings, estimator)
    return None


def _ask(
    tx: Tx, owner: Owner, session: Session, unread: list[InboxItem], settings: Settings, estimator: CostEstimator
) -> Ask | None:
    items = _next_events(unread, estimator.room, one_by_one=owner.faults > 0)
    history = steps.history(tx, owner)
    corrected = map(json_line, corrections.for_worker(tx, session, history.steps))
    events = "\n".join([*corrected, *(item.line for item in items)])
    estimate = estimator.estimate(history, events)
    for_talk = talk.is_only_cause(unread, owner, history, continues=session.continues)
    payer = replace(budgets.Payer.of(owner, session), overheard=for_talk)
    granted = budgets.reserve(tx, payer, settings.budget, estimate)
    if not isinstance(granted, Refusal):
        session.state, numbers = "running", [item.id for item in items]
        ask = Ask(history, events, numbers, session.speculative, granted.id, session.model, for_talk)
        probe = model_retries.is_worth_a_probe(owner, settings.models.attempts)
        return replace(ask, stream=owner.timed_out, probe=probe)
    if for_talk and granted.spent:  # it is read with whatever wakes the session next
        session.continues = False
        _park(tx, owner, session, [], settings)
        return None
    if granted.spent and session.silent:
        sessions.fail(tx, session, "the budget for unasked work is spent")
        return None
    if granted.spent and session.investigating and session.at_work:  # tomorrow would be too late
        sessions.fail(tx, session, "its budget is spent, so nobody is looking into this")
        return None
    if granted.spent and spaces.peer_in(session.space):  # another agent would wait on it unseen
        sessions.fail(tx, session, "its budget is spent", resumable=False)
        return None
    session.state = "waiting" if granted.spent else "queued"
    budgets.wait(tx, owner, granted)
    for thread in session.audience if granted.spent else []:
        if granted.cap == "session":
            root = session.root
            text = f"{sessions.title(root)} has spent its budget, and waits. To let it go on: /resume {root.ref}"
            messages.say_once(tx, thread, text, key=f"budget:{root.ref}:{root.allowances}:{thread.ref}")
        else:
            budgets.tell(tx, thread, session.requester, granted)
    return None


def commit(
    tx: Tx,
    owner: Owner,
    ask: Ask,
    answer: Answer,
    settings: Settings,
    estimator: CostEstimator,
    crowded: Crowded | None = None,
) -> Move:
    """Record the reply, consume the events that it read, and begin its calls."""
    session, reply, generation = owners.SESSION.subject(tx, owner), answer.reply, owner.generation
    steps.carry_over(tx, owner, ask.history)
    steps.record_reply(tx, owner, ask.events, reply, answer.rebuilt)
    budgets.settle(tx, ask.usage, reply)
    if not session.model:
        model_retries.resume(tx, owner)
    read = [tx.get_one(InboxItem, number) for number in ask.items]
    talk.count(owner, read, reply, for_talk=ask.for_talk)
    session.steps += bool(reply.calls) or not ask.for_talk
    session.continues = bool(reply.calls)
    for item in read:
        _consume(tx, session, item)
    if reply.calls:
        session.acted_at = tx.now
        session.strikes = 0 if any(map(TOOLS.parse_or_none, reply.calls)) else session.strikes + 1
        if any(call.name != "hand_back" for call in reply.calls):
            session.question = None  # it has gone back to work, so what it overheard was answer enough
    else:
        only_waits = _only_waits(reply, ask.history) and not any(map(_is_request, read))
        meanwhile = ask.speculative and not session.speculative
        _answer_in_text(tx, session, reply, addressed_meanwhile=meanwhile, only_waits=only_waits)
    return next_move(tx, owner, settings, estimator, crowded) if owner.generation == generation else None


def model_failed(tx: Tx, owner: Owner, ask: Ask, error: ModelError, settings: Settings) -> None:
    """Handle a failed call, and end the turn."""
    session, generation = owners.SESSION.subject(tx, owner), owner.generation
    # In an outage where calls hang, each try would be booked in full, and spend the session's budget on nothing.
    budgets.settle(tx, ask.usage, None if error.timed_out and owner.timed_out and not error.isolated else error)
    model_retries.note(tx, owner, error)
    waiting, attempts = [] if session.silent or ask.for_talk else session.audience, settings.models.attempts
    timed_out_before, owner.timed_out = owner.timed_out and owner.faults > 0, owner.timed_out or error.timed_out
    if session.model and error.cause:  # the other Workers' model is fine, so nothing is paused
        sessions.fail(tx, session, f"the provider of {session.model} {REMEDIES[error.cause][0]}")
    elif model_retries.holds_up_everyone(error) and not session.model:  # a fork's parent can go on without it
        if model_retries.is_worth_telling(pause := model_retries.pause(tx, owner, error), tx.now + error.retry_after):
            model_retries.tell(tx, waiting, pause)
        owners.back_off(tx, owner, pause.until - tx.now)
    elif model_retries.is_hopeless(error, owner.faults + 1, attempts, timed_out_before=timed_out_before):
        refusals.leave_out(tx, owner, session, [tx.get_one(InboxItem, number) for number in ask.items], error.failure)
        if owner.generation == generation:
            owners.park(tx, owner, tx.now)
    else:
        owner.faults += 1
        owners.back_off(tx, owner, model_retries.retry(tx, error, owner.faults, attempts, waiting))
    if session.live:
        session.state = "queued"
        marks.begin(tx, owner, "retry" if owner.not_before > tx.now else "queue")


def _lane(session: Session, unread: list[InboxItem]) -> Lane:
    if any(map(_is_request, unread)) or (session.owed and session.steps < _ANSWER_STEPS):
        return Lane.FOLLOW_UP
    return Lane.SPECULATIVE if session.speculative else Lane.ASKED


def _next_events(items: list[InboxItem], budget: int, *, one_by_one: bool) -> list[InboxItem]:
    """Return all of the task, then what fits in a third of the budget, so that a flood is read and not cut.

    After a failed call, messages come `one_by_one`, in case one of them was the cause.
    """
    used = 0
    for index, item in enumerate(items):
        used += weight_of(item.line)
        follows_message = one_by_one and index and items[index - 1].kind == "trigger"
        if index and item.kind != "task" and (used > budget // 3 or follows_message):
            return items[:index]
    return items


def _consume(tx: Tx, session: Session, item: InboxItem) -> None:
    item.unread = False
    if item.trigger and not (session.machine and session.machine.revoked):
        for path, file in inbox.attachments(tx, item.trigger).items():  # ahead of any job that could read them
            jobs.create(tx, session, operations.Put(path=path, file=file))
    addressed = _is_request(item)
    if item.trigger_id and addressed:
        session.owed = [*session.owed, item.trigger_id]
        session.steps = session.rounds = session.warnings = 0
    elif item.trigger and item.trigger.outcome == "resolved" and session.investigating:
        session.owed = [*session.owed, item.trigger.id]  # so that what it says to that is reported
    if (addressed or item.kind == "steer") and item.due_at >= session.asked_at:
        session.question = None
    if item.kind != "note" and not session.question:
        session.remind_at, session.reminded = None, False


def _is_request(item: InboxItem) -> bool:
    return item.kind == "trigger" and item.trigger is not None and item.trigger.addressed


def _only_waits(reply: Reply, history: History) -> bool:
    """Return whether a reply with no call says only that it waits. Anything more may be an answer."""
    last_results = takewhile(lambda step: step.type == "result", reversed(history.steps))
    if any("running" in step.data for step in last_results) and (not reply.text or _WILL_WAIT.fullmatch(reply.text)):
        return True
    return bool(_WAITING.fullmatch(reply.text))


def _answer_in_text(tx: Tx, session: Session, reply: Reply, *, addressed_meanwhile: bool, only_waits: bool) -> None:
    """Handle a reply with no call: the session waits while anything is open, and otherwise this is its report."""
    unseen_result = any(item.kind == "job" for item in inbox.unread(tx, session))
    still_open = session.question or jobs.running(tx, session) or approvals.awaited_by(tx, session)
    waits = (
        unseen_result or addressed_meanwhile or still_open or forks.live(tx, session) or hosts.awaited_by(tx, session)
    )
    is_owed = bool(session.owed) and not (waits and only_waits)
    if problem := _problem(reply, session, is_read=not (waits or session.following) or is_owed, waits=bool(waits)):
        session.strikes += 1
        inbox.put(tx, session, "note", steer_event(steps.SERVICE, f"Your reply {problem}. Answer, or call a tool."))
        return
    session.strikes = 0
    if not waits:
        sessions.finish(tx, session, "failed" if session.silent and not session.parent_id else "done", reply.text)
    elif is_owed:
        sessions.report(tx, session, "progress", reply.text)


def _problem(reply: Reply, session: Session, *, is_read: bool, waits: bool) -> str | None:
    """Return why a reply with no call can't be taken, or None. `is_read` is whether a person would get it."""
    if reply.cut_off:
        return "was cut off at your output limit"
    if reply.wrote_a_call:
        return "wrote a tool call as text, so nothing was run (to quote one, put it in backticks)"
    if is_read and not reply.text:
        return "was empty"
    if is_read and not waits and _WAITING.fullmatch(reply.text) and not session.strikes:
        return "waits, but nothing is running"
    # Some servers always send the reasoning along, so what follows it is taken at the second try.
    if is_read and INNER_TEXT in reply.reasoning and not session.strikes:
        return "held reasoning tags, so it was not sent (to quote them, put them in backticks)"
    return None


def _park(tx: Tx, owner: Owner, session: Session, items: list[InboxItem], settings: Settings) -> None:
    if session.remind_at is None and not session.reminded:
        session.remind_at = tx.now + settings.worker.remind_seconds
    times = [talk.due_at(item, owner) for item in items] + ([session.remind_at] if session.remind_at else [])
    session.state = "queued" if items and not owner.rests else "waiting"
    owners.park(tx, owner, min(times, default=None))
    owners.reset_failures(owner)


def _remind(tx: Tx, session: Session) -> None:
    """Send the wait's one reminder: a person may have missed the question, or the model forgotten an endless job."""
    session.remind_at, session.reminded = None, True
    if session.question:
        sessions.notify(tx, session, f"{session.ref} is still waiting for an answer: {headline(session.question, 300)}")
    elif approvals.awaited_by(tx, session):
        whose = "a member" if session.investigating else session.requester
        sessions.notify(tx, session, f"{session.ref} is still waiting for {whose}'s approval, above.")
    elif running := ", ".join(job.ref for job in jobs.running(tx, session)):
        text = (
            f"You have waited a long time for {running}. If the task is done, finish: nobody has seen your "
            "replies. If a job hangs, stop it. If it is just slow, keep waiting."
        )
        inbox.put(tx, session, "note", steer_event(steps.SERVICE, text))
