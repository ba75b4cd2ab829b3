"""What happens after a model call fails: wait and retry, pause, or give up. This is the one retry layer."""

import logging
import random
from collections.abc import Iterable

from sqlalchemy import select

from nightdesk.shared.provider import ModelError
from nightdesk.shared.provider_errors import REMEDIES
from nightdesk.shared.store import messages, owners, steps
from nightdesk.shared.store.database import Tx
from nightdesk.shared.store.schema import Message, Owner, Pause, Thread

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
_LONGEST_BACKOFF = 30
_BUSY_FACTOR = 20  # an overloaded provider may pass small requests and shed large ones, so it gets more tries
_STALE_SECONDS = 1200  # past a pause's next try. Nothing waited on it any more, so nothing found out that it ended
_TOLD_SECONDS = 86400
_NOTED_FAILURES = 10
_PROBED_FROM = 3


def backoff(failures: int, longest: float = _LONGEST_BACKOFF) -> float:
    return min(0.5 * 2.0 ** min(failures - 1, 20), longest) * random.uniform(0.75, 1)


def is_worth_a_probe(owner: Owner, attempts: int) -> bool:
    """Whether to look into the next failure. Most first ones pass by themselves."""
    return owner.failures + 1 >= min(_PROBED_FROM, attempts)


def holds_up_everyone(error: ModelError) -> bool:
    return error.failure == "refused" or (error.failure == "unavailable" and error.isolated is False)


def is_hopeless(error: ModelError, faults: int, attempts: int, *, timed_out_before: bool) -> bool:
    """Of a request that has failed `faults` times while the model answered others. A time-out is dear to repeat."""
    if error.failure != "unavailable" or (error.timed_out and timed_out_before):
        return True
    return faults >= attempts * (_BUSY_FACTOR if error.busy else 1)


def note(tx: Tx, owner: Owner, error: ModelError) -> None:
    """Only the first of a long run of failures are recorded."""
    owner.recoveries, owner.failures = 0, owner.failures + 1
    if owner.failures <= _NOTED_FAILURES or not holds_up_everyone(error):
        log.warning("%s: model call failed: %s", owner.id, error)
        steps.note(tx, owner, f"Model call failed: {error}")


def wait_for_provider(tx: Tx, owner: Owner, error: ModelError, waiting: Iterable[Thread]) -> bool:
    """Park the owner for another try, however long that goes on. Returns whether it is more than a blip."""
    cause, pause = error.cause or OUTAGE, tx.get(Pause, owner.queue)
    seconds = max(error.retry_after, backoff(owner.failures + (3 if error.cause else 0)))
    if pause is None or pause.cause != cause or tx.now > pause.until + _STALE_SECONDS:
        pause = pause or tx.insert(Pause(role=owner.queue, reason="", since=0))
        pause.cause, pause.since = cause, tx.now - (BLIP_SECONDS if error.timed_out else 0)
        if error.cause:
            log.error("Paused the %s until its model accepts calls: %s", pause.role, error)
    pause.reason, pause.until = str(error), tx.now + seconds
    if lasts := _lasts(pause, tx.now + error.retry_after):
        tell(tx, waiting, cause)
    owners.back_off(tx, owner, seconds)
    return lasts


def tell(tx: Tx, threads: Iterable[Thread], cause: str = OUTAGE) -> None:
    """Says why their requests wait, unless that is the last thing that they were told."""
    text = "My model provider is not answering. Your request is kept, and I'll pick it up as soon as it does."
    if cause != OUTAGE:
        what, remedy = REMEDIES[cause]
        text = (
            f"I'm paused: my model provider {what}. Whoever runs me needs to {remedy}. "
            "Your request is kept, and I'll pick it up then."
        )
    for thread in dict.fromkeys(threads):
        last = tx.first(Message, thread_id=thread.id, newest=True)
        if last is None or last.text != text or last.created_at < tx.now - _TOLD_SECONDS:
            messages.say(tx, thread, text)


def resume(tx: Tx, owner: Owner) -> None:
    """A call went through, so its role is not paused."""
    if pause := tx.get(Pause, owner.queue):
        if _lasts(pause, tx.now):
            log.warning("The %s's model answers again", pause.role)
        tx.delete(pause)


def current(tx: Tx) -> list[Pause]:
    """The pauses that hold up work now."""
    found = tx.scalars(select(Pause).where(Owner.has_work_for(Pause.role), Pause.until > tx.now - _STALE_SECONDS))
    return [pause for pause in found if _lasts(pause, pause.until)]


def describe(pause: Pause, *, detailed: bool) -> str:
    """Only the `detailed` form has the provider's words."""
    if pause.cause == OUTAGE:
        text = f"The {pause.role}'s model provider is not answering. Work waits, and goes on when it does."
    else:
        what, remedy = REMEDIES[pause.cause]
        text = f"The {pause.role} is paused, because its provider {what}. To go on, {remedy}."
    return f"{text} It said: {pause.reason}" if detailed else text


def _lasts(pause: Pause, until: float) -> bool:
    return pause.cause != OUTAGE or until - pause.since >= BLIP_SECONDS
