"""The sift's transactions: take the talk that is due, and commit what the calls found.

They run in the Router's turn, so whatever stops or restarts that, such as a halt, a purge or a deletion, stops them
too. Talk stays pending until a commit, and so is sifted again if its process dies.
"""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from sqlalchemy import Row, bindparam, exists, func, select
from sqlalchemy.orm import aliased

from nightdesk.router.decide.sift import call
from nightdesk.router.decide.sift.call import Part
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Owner, Thread, Trigger
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.model.context import NO_HISTORY
from nightdesk.shared.model.models import CostEstimator
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.replies import Reply
from nightdesk.shared.settings.main import Settings

log = logging.getLogger(__name__)

ROLE = "sift"  # as `nightdesk usage` lists it
MOST_CALLS = 8
_LONGEST_CHARS = 2000
_AFTER_US = 3  # messages in a thread that may be answers to ours
_RECOVERIES = 2  # in a row, after which the sift may be what kills the turn

_PLACE = aliased(Thread)
# Members' plain talk that the sift has yet to see. Once pending, anything else is the Router's at once.
UNSIFTED = (
    Trigger.sifted.is_(None)
    & ~Trigger.addressed
    & (Trigger.kind == "message")
    & (Trigger.role == "member")
    & Trigger.follows.is_(None)
    & Trigger.session_id.is_(None)
    & ~exists().where(_PLACE.id == Trigger.thread_id, _PLACE.mode == "investigate")
)
_PENDING = (Trigger.state == "pending", Trigger.space == bindparam("space"))
_WAITING = (
    select(Trigger.id, Trigger.created_at)
    .where(*_PENDING, UNSIFTED, Trigger.id.not_in(bindparam("taken", expanding=True)))
    .order_by(Trigger.id)
    .limit(bindparam("most"))
)
_UNDECIDED = select(Trigger.thread_id).where(*_PENDING, ~UNSIFTED, Trigger.sifted.is_(None))
_BEFORE = aliased(Trigger)
_OURS = select(Message.created_at).where(Message.thread_id == Trigger.thread_id).order_by(Message.id.desc()).limit(1)
_THEIRS = (
    select(_BEFORE.created_at)
    .where(_BEFORE.thread_id == Trigger.thread_id, _BEFORE.id < Trigger.id, _BEFORE.kind == "message")
    .order_by(_BEFORE.id.desc())
    .limit(1)
    .offset(_AFTER_US - 1)
)
_ANSWERS = select(Trigger.id).where(
    Trigger.id.in_(bindparam("ids", expanding=True)),
    _OURS.exists(),
    func.coalesce(_THEIRS.scalar_subquery(), 0) <= _OURS.scalar_subquery(),
)


def due_at(tx: Tx, space: str, settings: Settings, under_way: Collection[Part] = ()) -> float | None:
    """Return when the space's talk is next to be sifted, if any waits."""
    first = _waiting(tx, space, under_way, 1)
    return first[0].created_at + settings.router.batch_seconds if first else None


def is_due(tx: Tx, space: str, settings: Settings, under_way: Collection[Part]) -> bool:
    return len(under_way) < MOST_CALLS and (due_at(tx, space, settings, under_way) or math.inf) <= tx.now


def _waiting(tx: Tx, space: str, under_way: Collection[Part], most: int) -> Sequence[Row[int, float]]:
    return tx.columns(_WAITING, space=space, taken=[n for part in under_way for n in part.triggers], most=most)


def take(
    tx: Tx, owner: Owner, settings: Settings, estimator: CostEstimator, under_way: Collection[Part] = ()
) -> list[Part]:
    """Return the calls to make for the talk that waits. What no call is made for goes to the Router."""
    # After a failed call the provider may be down. Each try would then leave the Router hundreds more messages.
    free = (1 if owner.failures else MOST_CALLS) - len(under_way)
    if free <= 0 or not (waiting := _waiting(tx, owner.space, under_way, free * call.MOST_MESSAGES)):
        return []
    talk = tx.rows(Trigger, id=[row.id for row in waiting])
    for trigger in talk if owner.recoveries >= _RECOVERIES else _for_router(tx, talk):
        trigger.sifted = "spared"
    talk, granted = [trigger for trigger in talk if not trigger.sifted], list[Part]()
    payer = replace(budgets.Payer.of(owner, unasked=True), role=ROLE)
    for part in list(call.parts(tx, talk, estimator.room, settings.name))[:free] if talk else ():
        usage = budgets.reserve(tx, payer, settings.budget, estimator.estimate(NO_HISTORY, part.events))
        if not isinstance(usage, budgets.Refusal):
            granted.append(replace(part, usage=usage.id))
            continue
        for number in part.triggers:  # the Router meets the same cap, and waits or passes them over
            tx.get_one(Trigger, number).sifted = "spared"
    return granted


def _for_router(tx: Tx, talk: Sequence[Trigger]) -> list[Trigger]:
    """Return the talk that a call with no history can't judge: what is long, and what follows on the agent's doings."""
    answers = {number for (number,) in tx.columns(_ANSWERS, ids=[trigger.id for trigger in talk])}
    undecided = {number for (number,) in tx.columns(_UNDECIDED, space=talk[0].space)}
    return [
        t
        for t in talk
        if t.id in answers or t.thread_id in undecided or t.thread.live_session or len(t.wording) > _LONGEST_CHARS
    ]


def commit(tx: Tx, owner: Owner, outcomes: Sequence[tuple[Part, Reply | ModelError]]) -> None:
    """Pass over what the calls named, and leave all the rest to the Router."""
    talk = {t.id: t for t in tx.rows(Trigger, id=[number for part, _ in outcomes for number in part.triggers])}
    passed: dict[Trigger, str] = {}
    for part, outcome in outcomes:
        budgets.settle(tx, part.usage, outcome)
        found = call.verdicts(part, outcome)
        if found.fault:
            tx.after_commit(log.warning, "%s: the sift failed, so the Router gets its talk: %s", owner.id, found.fault)
        for number, version in part.triggers.items():
            if (trigger := talk[number]).state != "pending" or trigger.session_id:
                continue
            if number in found.passed and trigger.current.id == version:
                passed[trigger] = found.passed[number]
            else:
                trigger.sifted = "failed" if found.fault else "flagged"
    for trigger in _for_router(tx, list(passed)) if passed else ():  # a request may have come meanwhile
        trigger.sifted = "spared"
    for trigger, reason in passed.items():
        if not trigger.sifted:
            pass_over(trigger, reason)


def pass_over(trigger: Trigger, reason: str) -> None:
    trigger.state, trigger.reason, trigger.sifted = "ignored", reason, "passed"
