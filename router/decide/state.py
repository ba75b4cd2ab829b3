"""A Router's transactions: take a batch or park, commit a decision, cope with a failed call."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Select, select, update

from nightdesk.router.decide import batch as batches
from nightdesk.router.decide import decision
from nightdesk.router.decide.batch import Batch
from nightdesk.router.decide.decision import Decision, Found, Places, end_without_model
from nightdesk.router.decide.sift import state as sift
from nightdesk.router.decide.tools.catalog import TOOLS
from nightdesk.shared.base import metrics, spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.plan import Plan, Rows
from nightdesk.shared.db.schema import Owner, Pause, Trigger, Usage
from nightdesk.shared.domain.calls import model_retries, withholding
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import budgets
from nightdesk.shared.domain.work.budgets import Refusal
from nightdesk.shared.model.models import Answer, CostEstimator
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import owners


def next_batch(
    tx: Tx,
    owner: Owner,
    settings: Settings,
    estimator: CostEstimator,
    slow: Sequence[Batch] = (),
    *,
    sifting: bool = False,
) -> Batch | None:
    """Return the batch to decide now. If there is none, and no `slow` call or sift is under way, park the Router."""
    candidates, retry_at = batches.pending(tx, owner.space, slow)
    batch_delay, may_park = settings.router.batch_seconds, not (slow or sifting)
    times = [tx.now if t.urgent or t.page or t.failures or t.sifted else t.created_at + batch_delay for t in candidates]
    if (due_at := min(times, default=None)) is None or due_at > tx.now:
        if may_park:
            owner.recoveries = 0  # a turn that only sifts gets no reply, which would reset this
            talk_at = sift.due_at(tx, owner.space, settings)
            owners.park(tx, owner, min(filter(None, (due_at, retry_at, talk_at)), default=None))
        return None
    batch = batches.compose(tx, owner, candidates, estimator.room, settings)
    asked = any(t.urgent or t.page for t in candidates)
    estimate = estimator.estimate(batch.history, batch.events)
    granted = budgets.reserve(tx, budgets.Payer.of(owner, unasked=not asked), settings.budget, estimate)
    if not isinstance(granted, Refusal):
        return replace(batch, usage=granted.id, probe=model_retries.is_worth_a_probe(owner, settings.models.attempts))
    if granted.spent and not asked:  # requests that wait for another try still have their share
        unasked = _pending(owner).where(~Trigger.addressed, ~Trigger.page, Trigger.kind != "report")
        for trigger in tx.scalars(unasked).all():
            _pass_over(trigger)
        return next_batch(tx, owner, settings, estimator, slow, sifting=sifting)
    if may_park:
        if granted.spent:
            _handle_without_budget(tx, owner, granted)
        budgets.wait(tx, owner, granted)
    return None


def _pending(owner: Owner) -> Select[Trigger]:
    return select(Trigger).where(Trigger.state == "pending", Trigger.space == owner.space).order_by(Trigger.id)


def _pass_over(trigger: Trigger) -> None:
    trigger.state, trigger.reason = "ignored", "the budget for unasked work is spent"


def _handle_without_budget(tx: Tx, owner: Owner, refusal: budgets.Refusal) -> None:
    """Do what needs no budget: reports go out as written, talk is ignored, and requests are told to wait."""
    for trigger in tx.scalars(_pending(owner)).all():
        if trigger.is_report:
            end_without_model(tx, trigger, "the budget is spent")
        elif spaces.is_peer(trigger.sender):  # which would wait on it unseen
            end_without_model(tx, trigger, "today's budget for it is spent", quote=False)
        elif trigger.addressed:
            budgets.tell(tx, trigger.thread, trigger.sender, refusal)
        else:
            _pass_over(trigger)


def plan_for_commit(batch: Batch, answer: Answer) -> Plan:
    own = Rows(Usage, id=batch.usage), Rows(Pause, role=owners.ROUTER.queue), *budgets.needs()
    return decision.plan(batch.space, batch.triggers, answer.reply.calls, *own)


def commit(
    tx: Tx,
    owner: Owner,
    batch: Batch,
    answer: Answer,
    settings: Settings,
    found: Found | None = None,
    places: Places | None = None,
) -> None:
    step = steps.record_reply(tx, owner, batch.bare if answer.afresh else batch.events, answer.reply, answer.rebuilt)
    budgets.settle(tx, batch.usage, answer.reply)
    model_retries.resume(tx, owner)
    calls = answer.reply.calls
    results = Decision(tx, owner.space, batch.triggers, found or {}, places or {}).carry_out(TOOLS, calls, settings)
    tx.after_commit(metrics.BATCH_SIZE.observe, len(batch.triggers))
    for trigger in (tx.get_one(Trigger, number) for number in batch.triggers):
        trigger.decided_in, trigger.failures = step.id, 0
        if trigger.addressed and trigger.state != "pending":
            tx.after_commit(metrics.DECISION.observe, tx.now - trigger.created_at)
    for call, result in zip(calls, results, strict=True):
        steps.record_result(tx, owner, call, result)
    if batch.noted and not answer.afresh:
        tx.execute(update(Trigger).where(Trigger.id.in_(batch.noted)).values(router_unaware=False))


def ends_turn(batch: Batch, outcome: Answer | ModelError) -> bool:
    """Return whether the call failed in a way for which the whole Router backs off."""
    return isinstance(outcome, ModelError) and (
        model_retries.holds_up_everyone(outcome) or (outcome.isolated is None and len(batch.triggers) > 1)
    )


def settle(tx: Tx, _: Owner, batch: Batch, error: ModelError) -> None:
    budgets.settle(tx, batch.usage, error)


def model_failed(tx: Tx, owner: Owner, batch: Batch, error: ModelError, settings: Settings) -> bool:
    """Handle a failed call, and return whether the turn goes on."""
    budgets.settle(tx, batch.usage, error)
    model_retries.note(tx, owner, error)
    if ends_turn(batch, error):
        owners.back_off(tx, owner, pause_for_provider(tx, owner, error))
        return False
    if error.isolated is not None:
        model_retries.resume(tx, owner)
    for trigger in tx.scalars(_pending(owner).where(Trigger.id.in_(batch.triggers))).all():
        trigger.failures += 1
        if len(batch.triggers) == 1:
            _failed_alone(tx, owner, trigger, error, settings.models.attempts)
    return True


def pause_for_provider(tx: Tx, owner: Owner, error: ModelError) -> float:
    """Pause the Router and return the seconds until the next try. In a long pause, reports go out as written."""
    pause = model_retries.pause(tx, owner, error)
    if model_retries.is_worth_telling(pause, tx.now + error.retry_after):
        for trigger in tx.scalars(_pending(owner).where(Trigger.addressed | (Trigger.kind == "report"))).all():
            if trigger.is_report:
                end_without_model(tx, trigger, "the Router is paused")
            else:
                model_retries.tell(tx, [trigger.thread], pause)
    return pause.until - tx.now


def _failed_alone(tx: Tx, owner: Owner, trigger: Trigger, error: ModelError, attempts: int) -> None:
    """Give up on a trigger whose call failed, or set the time of its next try."""
    hopeless = model_retries.is_hopeless(error, trigger.failures, attempts, timed_out_before=trigger.failures > 1)
    if hopeless or (trigger.is_report and trigger.failures > 2):  # a report can go out as written
        end_without_model(tx, trigger, model_retries.CAUSES[error.failure], quote=error.failure != "declined")
        # Or it would fail the thread's next task too, as part of what was said earlier.
        if error.failure == "declined" or not (trigger.is_report or error.failure == "too_long"):
            withholding.withhold(tx, trigger, "refused", by=owner)
    else:
        waiting = [trigger.thread] if trigger.addressed else []
        trigger.not_before = tx.now + model_retries.retry(tx, error, trigger.failures, attempts, waiting)


def abandon(tx: Tx, owner: Owner, cause: str) -> None:
    """Fail the batch that is next in line, and go on with what lies behind it."""
    for trigger in batches.pending(tx, owner.space)[0]:
        end_without_model(tx, trigger, cause)
    owners.park(tx, owner, tx.now)
