"""Owners and their leases: who may take a turn, and when."""

from dataclasses import dataclass

from nightdesk.shared.base import metrics, spaces
from nightdesk.shared.base.broker import Lane, Queue
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Session, Thread

IDLE = "idle:team"


class LeaseLostError(Exception):
    """Another turn took over, or the owner was stopped. The transaction changes nothing."""


@dataclass(frozen=True)
class Lease:
    owner: str
    generation: int


def of_session(tx: Tx, session: Session) -> Owner:
    return _ensure(tx, session.ref, "worker", session.space)


def of_router(tx: Tx, space: str) -> Owner:
    return _ensure(tx, f"router:{space}", "router", space)


def of_watchdog(tx: Tx, space: str) -> Owner:
    return _ensure(tx, f"watchdog:{space}", "watchdog", space)


def of_idle(tx: Tx) -> Owner:
    return _ensure(tx, IDLE, "idle", spaces.TEAM)


def of_outbox(tx: Tx, thread: Thread) -> Owner:
    return _ensure(tx, thread.ref, "outbox", thread.space)


def of_service_job(tx: Tx, job: Job) -> Owner:
    return _ensure(tx, job.ref, "mcp" if job.operation["type"] == "mcp" else "errand", job.session.space)


def _ensure(tx: Tx, name: str, queue: Queue, space: str) -> Owner:
    return tx.get(Owner, name) or tx.insert(Owner(id=name, queue=queue, space=space))


def wake(tx: Tx, owner: Owner, delay: float = 0) -> None:
    """Ask for a turn. A running turn is only told: it looks for new work in the transaction that parks it."""
    if owner.lease_until is not None:
        tx.topics.add(owner.id)
        return
    due_at = max(tx.now + delay, owner.not_before)
    if owner.due_at is None or due_at < owner.due_at:
        owner.due_at = due_at
        enqueue(tx, owner)


def promote(tx: Tx, owner: Owner, lane: Lane) -> None:
    """Raise the owner's priority to `lane`, and enqueue it again if a turn is scheduled."""
    if lane < owner.lane:
        owner.lane = lane.value
        if owner.due_at is not None:
            enqueue(tx, owner)


def enqueue(tx: Tx, owner: Owner) -> None:
    tx.to_enqueue[owner.queue, owner.id] = Lane(owner.lane), (owner.due_at or tx.now) - tx.now


def claim(tx: Tx, name: str, holder: str, seconds: float) -> Owner | None:
    """Take the lease if a turn is due, or if the last holder let it run out."""
    owner = tx.get(Owner, name)
    if owner is None:
        return None
    if owner.lease_until is not None:
        if owner.lease_until > tx.now:
            return None
        owner.recoveries += 1
        tx.after_commit(metrics.RECOVERIES.labels(owner.queue).inc)
    elif owner.due_at is None:
        return None
    elif owner.due_at > tx.now:
        enqueue(tx, owner)
        return None
    owner.generation += 1
    owner.holder, owner.lease_until, owner.due_at, owner.next_at_cap = holder, tx.now + seconds, None, None
    return owner


def check(tx: Tx, lease: Lease) -> Owner:
    owner = tx.get_one(Owner, lease.owner)
    if owner.generation != lease.generation:
        raise LeaseLostError(lease.owner)
    return owner


def renew(tx: Tx, leases: set[Lease], seconds: float) -> set[Lease]:
    """Extend these leases, and return the ones that are lost."""
    lost = set(leases)
    for owner in tx.rows(Owner, id=[lease.owner for lease in leases]):
        if (lease := Lease(owner.id, owner.generation)) in leases:
            owner.lease_until = tx.now + seconds
            lost.remove(lease)
    return lost


def park(tx: Tx, owner: Owner, until: float | None = None) -> None:
    """End the turn, whoever is running it. The next one comes at `until`, or when something wakes it."""
    owner.generation += 1
    owner.holder = owner.lease_until = owner.due_at = owner.next_at_cap = None
    if until is not None:
        wake(tx, owner, until - tx.now)


def back_off(tx: Tx, owner: Owner, seconds: float) -> None:
    owner.not_before = tx.now + seconds
    park(tx, owner, owner.not_before)


def reset_failures(owner: Owner) -> None:
    owner.failures = owner.faults = owner.recoveries = 0
    owner.timed_out = False
