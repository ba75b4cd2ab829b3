"""Which router listens to a channel, how far it has read, and what is wrong with it."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import select

from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Listener, Owner
from nightdesk.shared.turns import owners

TOPIC = "listeners"  # a router is leaving, so its leases are about to change hands


def hold(tx: Tx, source: str, holder: str, seconds: float) -> bool:
    """Take or renew the lease. Two listeners for a moment do no harm, since triggers have keys."""
    listener = _ensure(tx, source)
    if listener.holder == holder or listener.lease_until <= tx.now:
        listener.holder, listener.lease_until = holder, tx.now + seconds
    return listener.holder == holder


def release(tx: Tx, source: str, holder: str) -> None:
    """Give up the lease, so that another router takes it at once."""
    if (listener := tx.get(Listener, source)) and listener.holder == holder and listener.lease_until:
        listener.lease_until = 0
        tx.topics.add(TOPIC)


def cursors(tx: Tx, source: str) -> dict[str, Any]:
    return listener.cursors if (listener := tx.get(Listener, source)) else {}


def save(tx: Tx, source: str, changes: dict[str, Any]) -> None:
    listener = _ensure(tx, source)
    listener.cursors = {name: value for name, value in (listener.cursors | changes).items() if value is not None}


def problem(tx: Tx, source: str) -> str | None:
    """Return what is wrong with the channel, in sending or in listening, or None."""
    return listener.refusal or listener.problem if (listener := tx.get(Listener, source)) else None


def listening_problem(tx: Tx, source: str) -> str | None:
    return listener.problem if (listener := tx.get(Listener, source)) else None


def refuse(tx: Tx, source: str, cause: str) -> None:
    _ensure(tx, source).refusal = f"Answers are waiting: {cause}"


def clear_refusal(tx: Tx, source: str) -> bool:
    """Forget that the channel refused to send, and return whether it had."""
    if (listener := tx.get(Listener, source)) is None or listener.refusal is None:
        return False
    listener.refusal = None
    return True


def report(tx: Tx, source: str, problem: str | None) -> None:
    listener = _ensure(tx, source)
    if bool(problem) != bool(listener.problem):
        listener.since = tx.now
    listener.problem = problem


def _ensure(tx: Tx, source: str) -> Listener:
    return tx.get(Listener, source) or tx.insert(Listener(source=source))


def try_again(tx: Tx, sources: Iterable[str]) -> None:
    """Wake the outboxes that wait, if any of these channels was refusing us. It may have new credentials."""
    if [source for source in sources if clear_refusal(tx, source)]:
        for owner in tx.scalars(select(Owner).where(Owner.queue == owners.OUTBOX.queue, Owner.due_at > tx.now)).all():
            if not owner.failures:  # the others wait as their service asked
                owner.not_before = 0
                owners.wake(tx, owner)
