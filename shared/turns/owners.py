"""Owners and their leases: who may take a turn, and when."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from nightdesk.shared.base import metrics
from nightdesk.shared.base.broker import Lane, Queue
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import Job, Owner, Session, Thread
from nightdesk.shared.turns import marks

Subject = TypeVar("Subject", Session, Thread, Job, str)
Row = TypeVar("Row", Session, Thread, Job)


class LeaseLostError(Exception):
    """Another turn took over, or the owner was stopped. The transaction changes nothing."""


@dataclass(frozen=True)
class Lease:
    owner: str
    generation: int
    family: tuple[int, ...] = field(default=(), compare=False)  # a session's lineage


@dataclass(frozen=True)
class OwnerKind(Generic[Subject]):
    """One kind of thing that takes turns. An owner works for its subject: a row, whose id it shares, or a space."""

    queue: Queue
    table: type[Subject]
    runs_while_halted: bool = False
    has_brief: bool = False  # the first step of its trajectory stays in every prompt

    def name(self, subject: Subject) -> str:
        return f"{self.queue}:{subject}" if isinstance(subject, str) else subject.ref

    def of(self, tx: Tx, subject: Subject) -> Owner:
        """Return the subject's owner, which is made when it is first needed."""
        name, space = self.name(subject), subject if isinstance(subject, str) else subject.space
        return tx.get(Owner, name) or tx.insert(Owner(id=name, queue=self.queue, space=space))

    def subject(self: "OwnerKind[Row]", tx: Tx, owner: Owner) -> Row:
        return tx.get_one(self.table, self.table.number_of(owner.id))


SESSION = OwnerKind("worker", Session, has_brief=True)
DELEGATION = OwnerKind("agent", Session)  # made with its session, so that `SESSION.of` finds this one
OUTBOX = OwnerKind("outbox", Thread, runs_while_halted=True)
SERVICE_JOB, MCP_CALL = OwnerKind("errand", Job), OwnerKind("mcp", Job)
ROUTER, WATCHDOG, IDLE = OwnerKind("router", str), OwnerKind("watchdog", str), OwnerKind("idle", str)
KINDS = {kind.queue: kind for kind in (SESSION, DELEGATION, OUTBOX, SERVICE_JOB, MCP_CALL, ROUTER, WATCHDOG, IDLE)}
RUNS_WHILE_HALTED = Owner.queue.in_([queue for queue, kind in KINDS.items() if kind.runs_while_halted])


def of_service_job(tx: Tx, job: Job) -> Owner:
    return (MCP_CALL if job.operation.type == "mcp" else SERVICE_JOB).of(tx, job)


def wake(tx: Tx, owner: Owner, delay: float = 0) -> None:
    """Ask for a turn. A running turn is only told: it looks for new work in the transaction that parks it."""
    if owner.lease_until is not None:
        tx.topics.add(owner.id)
        return
    due_at = max(tx.now + delay, owner.not_before)
    if owner.due_at is None or due_at < owner.due_at:
        owner.due_at = due_at
        enqueue(tx, owner)
        if due_at <= tx.now:
            marks.begin(tx, owner, "queue")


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
        marks.begin(tx, owner, "recovery", since=owner.lease_until - seconds)  # when it was last renewed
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
