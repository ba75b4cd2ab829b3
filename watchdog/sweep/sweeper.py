"""The liveness sweep. It needs no model, and any number of processes may run it."""

from typing import Any

from sqlalchemy import Float, bindparam, delete, exists, or_, select, update

from nightdesk.shared.base.broker import Broker, Lane, Queue
from nightdesk.shared.db.database import Store, Tx
from nightdesk.shared.db.schema import Approval, Job, Owner, Pause, Session
from nightdesk.shared.domain.work import approvals
from nightdesk.shared.settings.main import Settings
from nightdesk.shared.turns import halt_state, owners
from nightdesk.shared.turns.background import surviving
from nightdesk.watchdog.sweep import absence, cleanup

_NOW = bindparam("now", type_=Float)
_UNCLAIMED = select(Owner.queue, Owner.id, Owner.lane).where(or_(Owner.lease_until <= _NOW, Owner.due_at <= _NOW))
# Whether each kind of housekeeping may have work. At rest none has, and then a sweep is one short transaction.
_MAY_HAVE_WORK = select(
    exists().where(Approval.state == "pending", Approval.expires_at <= _NOW),
    exists().where(Job.state == "open"),
    exists().where(
        or_(Session.workspace == "present", Session.workspace == "saving"), Session.ended_at < bindparam("old")
    ),
)


async def sweep(store: Store, broker: Broker, settings: Settings) -> None:
    """Enqueue every expired lease and every turn that is due. Recovery is then an ordinary turn."""
    unclaimed, (has_overdue, has_jobs, has_old) = await store.read(_look, settings.daemon.keep_seconds)
    if unclaimed:
        queued = await broker.queued()
        for queue, owner, lane in unclaimed:
            if owner not in queued:
                broker.enqueue(queue, owner, lane)
    await store.check()
    with surviving("Expiring approvals"):
        if has_overdue:
            await store.write(approvals.expire)
    with surviving("Looking for absent machines"):
        if has_jobs and await store.read(absence.due, settings.daemon, store.uptime):
            await store.write(absence.act, settings.daemon, store.uptime)
    with surviving("Removing old workspaces"):
        if has_old and await store.read(cleanup.due, settings.daemon):
            await store.write(cleanup.act, settings.daemon)


def take_over(tx: Tx, holder: str) -> None:
    """At start-up, don't wait out a dead predecessor's leases, nor a hold that new settings may have ended."""
    tx.execute(update(Owner).where(Owner.lease_until.is_not(None), Owner.holder == holder).values(lease_until=0))
    paused = Owner.queue.in_(select(Pause.role))
    tx.execute(update(Owner).where(Owner.due_at == Owner.not_before, paused).values(due_at=tx.now, not_before=0))
    tx.execute(delete(Pause))
    tx.execute(update(Owner).where(Owner.held_by.is_not(None), Owner.due_at.is_not(None)).values(due_at=tx.now))


def _look(tx: Tx, keep_seconds: float) -> tuple[list[tuple[Queue, str, Lane]], list[Any]]:
    """Return the turns that nobody is taking, and the answers to `_MAY_HAVE_WORK`."""
    unclaimed = [(queue, owner, Lane(lane)) for queue, owner, lane in tx.columns(_UNCLAIMED, now=tx.now)]
    if unclaimed and halt_state.current(tx):
        unclaimed = [turn for turn in unclaimed if owners.KINDS[turn[0]].runs_while_halted]
    return unclaimed, list(tx.columns(_MAY_HAVE_WORK, now=tx.now, old=tx.now - keep_seconds)[0])
