"""What happens after a model call fails: wait and retry, pause, or give up. This is the one retry layer.

A call is not retried in place. Its owner parks until a set time, so the wait holds no slot and survives a restart.
"""

import logging
from collections.abc import Iterable

from sqlalchemy import select

from nightdesk.shared.base.retries import backoff
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Message, Owner, Pause, Thread, Trigger
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import messages
from nightdesk.shared.model.provider import ModelError
from nightdesk.shared.model.provider_errors import REMEDIES

log = logging.getLogger(__name__)

OUTAGE = "outage"
BLIP_SECONDS = 15  # nobody is told of a shorter outage
# For people in a thread. The provider's own words go to the log and the trajectory.
CAUSES = {
    "unavailable": "my model provider keeps failing on it",
    "declined": "my model refused to answer it, under its provider's content policy",
    "too_long": "it is too long for my model",
    "rejected": "my model provider rejected the request",
}
_BUSY_FACTOR = 20  # an overloaded provider may pass small requests and shed large ones, so it gets more tries
_STALE_SECONDS = 1200  # past a pause's next try. Nothing waited on it any more, so nothing found out that it ended
_TOLD_SECONDS = 86400
_NOTED_FAILURES = 10
_PROBED_FROM = 3


def cause_of(error: ModelError) -> str:
    """Return, in words for a person, why a call that is not tried again failed."""
    if holds_up_everyone(error):
        return f"my model provider {REMEDIES[error.cause][0] if error.cause else 'is not answering'}"
    return CAUSES[error.failure]


def is_worth_a_probe(owner: Owner, attempts: int) -> bool:
    """Return whether to probe the provider if the next call fails. Most first failures pass by themselves."""
    return owner.failures + 1 >= min(_PROBED_FROM, attempts)


def holds_up_everyone(error: ModelError) -> bool:
    return error.failure == "refused" or (error.failure == "unavailable" and error.isolated is False)


def is_hopeless(error: ModelError, faults: int, attempts: int, *, timed_out_before: bool) -> bool:
    """Return whether to give up a request that failed `faults` times while others passed. Time-outs cost most."""
    if error.failure != "unavailable" or (error.timed_out and timed_out_before):
        return True
    return faults >= attempts * (_BUSY_FACTOR if error.busy else 1)


def retry(tx: Tx, error: ModelError, faults: int, attempts: int, waiting: Iterable[Thread]) -> float:
    """Return the seconds until one request's next try. If only a busy provider keeps it going, tell those who wait."""
    if error.busy and faults >= attempts:
        tell(tx, waiting)
    return max(error.retry_after, backoff(faults))


def note(tx: Tx, owner: Owner, error: ModelError) -> None:
    """Count a failed call and record it, unless it is one more in a long outage."""
    owner.recoveries, owner.failures = 0, owner.failures + 1
    if owner.failures <= _NOTED_FAILURES or not holds_up_everyone(error):
        log.warning("%s: model call failed: %s", owner.id, error)
        steps.note(tx, owner, f"Model call failed: {error}")


def pause(tx: Tx, owner: Owner, error: ModelError) -> Pause:
    """Record that the owner's role waits for its provider, and until when. A paused role never gives up."""
    cause, row = error.cause or OUTAGE, tx.get(Pause, owner.queue)
    if row is None or row.cause != cause or tx.now > row.until + _STALE_SECONDS:
        row = row or tx.insert(Pause(role=owner.queue, reason="", since=0))
        row.cause, row.since = cause, tx.now - (BLIP_SECONDS if error.timed_out else 0)
        if error.cause:
            log.error("Paused the %s until its model accepts calls: %s", row.role, error)
    row.reason, row.until = str(error), tx.now + max(error.retry_after, backoff(owner.failures + 3 * bool(error.cause)))
    return row


def is_worth_telling(row: Pause, until: float) -> bool:
    """Return whether a pause that goes on until then is worth telling people about."""
    return row.cause != OUTAGE or until - row.since >= BLIP_SECONDS


def tell(tx: Tx, threads: Iterable[Thread], row: Pause | None = None) -> None:
    """Tell the threads why they wait: once in a pause, and never twice in a row, since a restart begins a new pause."""
    text = "My model provider is not answering. Your request is kept, and I'll pick it up as soon as it does."
    if row and row.cause != OUTAGE:
        what, remedy = REMEDIES[row.cause]
        text = (
            f"I'm paused: my model provider {what}. Whoever runs me needs to {remedy}. "
            "Your request is kept, and I'll pick it up then."
        )
    for thread in dict.fromkeys(threads):
        told = tx.first(Message, thread_id=thread.id, text=text, newest=True)
        is_last = told is tx.first(Message, thread_id=thread.id, newest=True)
        if not told or told.created_at < (tx.now - _TOLD_SECONDS if is_last else row.since if row else tx.now):
            messages.say(tx, thread, text)


def tell_new_request(tx: Tx, owner: Owner, trigger: Trigger) -> None:
    """Tell a request that comes during a pause at once, since the next try may be an hour off."""
    waits = trigger.addressed and owner.not_before > tx.now
    if waits and (row := tx.get(Pause, owner.queue)) and is_worth_telling(row, owner.not_before):
        tell(tx, [trigger.thread], row)


def resume(tx: Tx, owner: Owner) -> None:
    """End the pause of the owner's role, since a call went through."""
    if row := tx.get(Pause, owner.queue):
        if is_worth_telling(row, tx.now):
            log.warning("The %s's model answers again", row.role)
        tx.delete(row)


def current(tx: Tx) -> list[Pause]:
    """Return the pauses that hold up work now."""
    found = tx.scalars(select(Pause).where(Owner.has_work_for(Pause.role), Pause.until > tx.now - _STALE_SECONDS))
    return [row for row in found if is_worth_telling(row, row.until)]


def describe(row: Pause, *, detailed: bool) -> str:
    """Describe a pause for people. Only the `detailed` form has the provider's words."""
    if row.cause == OUTAGE:
        text = f"The {row.role}'s model provider is not answering. Work waits, and goes on when it does."
    else:
        what, remedy = REMEDIES[row.cause]
        text = f"The {row.role} is paused, because its provider {what}. To go on, {remedy}."
    return f"{text} It said: {row.reason}" if detailed else text
